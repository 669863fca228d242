"""What a model has and SBML lacks, kept in an annotation that other programs pass over."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

from proppa_jax.errors import ProppaError
from proppa_jax.formats import syntax
from proppa_jax.formats.parser import parse_statements
from proppa_jax.formats.sbml.names import is_name
from proppa_jax.formats.source import Source

NAMESPACE = "urn:proppa-jax:annotation:1"
# The function `(open, rate)` through which a law stops at a bound. Continuous methods have no gates.
GATE = "proppa_gate"

_DATA_LINES = ("observe", "snapshots")
_OTHER_LINES = ("start", "infer")


@dataclass
class Annotation:
    names: dict[str, str] = field(default_factory=dict)  # by id, where the two differ
    statements: list[str] = field(default_factory=list)
    deterministic: str | None = None

    def element(self) -> Element:
        kept = Element("proppa", xmlns=NAMESPACE)
        for identifier, name in self.names.items():
            SubElement(kept, "name", of=identifier).text = name
        for statement in self.statements:
            SubElement(kept, "statement").text = statement
        if self.deterministic:
            SubElement(kept, "deterministic").text = self.deterministic
        return kept

    def restored(
        self, known: Collection[str], origin: Path, folder: Path
    ) -> Iterator[tuple[syntax.Node, str]]:
        """Each statement and its text, with paths that start in `folder` rather than in `origin`."""
        for text in self.statements:
            match parse_statements(Source("The ProPPA annotation", text), known):
                case [syntax.Directive(keyword=keyword, argument=path) as line] if keyword in _DATA_LINES:
                    yield line, data_line(keyword, origin / path, folder)
                case [syntax.Directive(keyword=keyword) as line] if keyword in _OTHER_LINES:
                    yield line, text
                case [syntax.System(component=syntax.Population() as count)] if re.fullmatch(r"[^;]*]", text):
                    yield count, text
                case [syntax.Definition() | syntax.Measurement() | syntax.Bounds() as statement]:
                    yield statement, text
                case _:
                    raise ProppaError(f"The ProPPA annotation cannot hold {text!r}. Remove that statement.")


def read_annotation(root: Element) -> Annotation | None:
    kept = root.find(f"{{*}}model/{{*}}annotation/{{{NAMESPACE}}}proppa")
    if kept is None:
        return None
    names = {name.get("of", ""): (name.text or "").strip() for name in kept.iterfind("{*}name")}
    for identifier, name in names.items():
        if not is_name(name):
            raise ProppaError(f"The ProPPA annotation calls '{identifier}' {name!r}, which is not a name.")
    statements = [(statement.text or "").strip() for statement in kept.iterfind("{*}statement")]
    return Annotation(names, statements, kept.findtext("{*}deterministic"))


def data_line(keyword: str, path: Path, folder: Path) -> str:
    relative = Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    if re.search('["\u2018\u2019\u201c\u201d]', relative) or not relative.isprintable():
        raise ProppaError(f"No '{keyword}' line can spell the path {relative!r}. Rename the file.")
    return f'{keyword}("{relative}");'
