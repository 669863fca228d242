"""Model text to syntax nodes."""

import functools
import re
from collections.abc import Collection
from importlib.resources import files
from typing import Any

from lark import Lark, Token, UnexpectedInput
from lark.exceptions import VisitError

from proppa_jax.formats import syntax
from proppa_jax.formats.nodes import INNER_COLON, Nodes, Side
from proppa_jax.formats.source import Place, Source
from proppa_jax.formats.syntax import Node
from proppa_jax.formats.syntax_errors import DIRECTIVES, syntax_error, unknown_statement

COMMENT = re.compile(r"//[^\n]*|/\*[\s\S]*?\*/")

# What word processors put in place of ASCII, one character for one, so that columns hold.
_PLAIN = str.maketrans("\u2212\u2018\u2019\u201c\u201d", "-''\"\"")
_JOINED_NAME = re.compile(r"\b([^\W\d]\w*(?::\w+)+)\s*(?:=(?!=)|::=|~|<<|>>|[↓↑⊕⊖⊙]|\(\s*[-+.]\s*\)|:(?!\w))")
_JOINED_REACTION = re.compile(r"[=+]\s*\(\s*([^\W\d]\w*(?::\w+)+)\s*[,\[]")
_JOINED_SPECIES = re.compile(r"\bspecies\s+([^\W\d]\w*(?::\w+)+)\s*[;@]")
# The colon of `at t1:X = 0` and of `species A:upper = 9` joins nothing.
_WITH_SETTINGS = re.compile(
    r"(?<![\w:.@])(?:at|when)(?:\s+[\w.]|\s*[-+(!])[^;]*|:(?:upper|lower|size|type)\s*="
)


def parse_statements(source: Source, known: Collection[str] = ()) -> list[Node]:
    """`known` holds the names that are defined elsewhere, which matter only if they have a colon."""
    if source.text.lstrip().startswith(("<?xml", "<sbml")):
        raise Place(source).error(
            "This is XML, not model text. Read an SBML file with load(path) or import(path);"
        )
    defining = _WITH_SETTINGS.sub(" ", COMMENT.sub(" ", source.text))
    patterns = (_JOINED_NAME, _JOINED_REACTION, _JOINED_SPECIES)
    defined = [name for pattern in patterns for name in pattern.findall(defining)]
    return _parse(source, "model", [*known, *defined])


def parse_value(source: Source, known: Collection[str]) -> Node:
    """An expression or a distribution."""
    return _parse(source, "value", known)


def parse_imports(source: Source) -> list[syntax.Directive]:
    """The `import` statements alone, since the names that they bring decide how the rest is read."""
    if "import" not in source.text:
        return []
    kept = [" "] * len(source.text)
    calls = f"{COMMENT.pattern}|{_grammar().get_terminal('DIRECTIVE').pattern.to_regexp()}"
    for call in re.finditer(calls, source.text.translate(_PLAIN)):
        if re.match(r"import\s*\(", call[0]):
            kept[call.start() : call.end()] = call[0]
    return _parse(source, "model", (), "".join(kept))


def parse_equation(source: Source, known: Collection[str]) -> tuple[Side, Side]:
    """The species and stoichiometries on each side of `S + I -> 2 I`."""
    return _parse(source, "equation", known)


@functools.cache
def _grammar() -> Lark:
    text = files("proppa_jax.formats").joinpath("grammar.lark").read_text(encoding="utf-8")
    return Lark(text, parser="lalr", start=["model", "value", "equation"])


def _parse(source: Source, start: str, known: Collection[str], excerpt: str | None = None) -> Any:
    """`excerpt` is the source's text with parts blanked out."""
    text = (excerpt or source.text).translate(_PLAIN)
    for name in sorted({name for name in known if ":" in name}, key=len, reverse=True):
        text = re.sub(rf"\b{re.escape(name)}\b", name.replace(":", INNER_COLON), text)
    parser = _grammar().parse_interactive(text, start=start)
    read: list[Token] = []
    try:
        for token in parser.lexer_thread.lex(parser.parser_state):
            if token.type in ("OTHER_KEYWORD", "DIRECTIVE"):
                keyword = re.split(r"\W", token)[0]
                if token.type == "OTHER_KEYWORD" or keyword not in DIRECTIVES:
                    raise unknown_statement(Place(source, token.start_pos or 0), keyword)
            parser.feed_token(token)
            read.append(token)
        tree = parser.feed_eof()
    except UnexpectedInput as error:
        at_end = getattr(error, "token", None) is not None and error.token.type == "$END"  # type: ignore[attr-defined]
        offset = None if at_end else error.pos_in_stream
        raise syntax_error(source, offset, read, parser.accepts()) from None
    try:
        return Nodes(source).transform(tree)
    except VisitError as error:
        raise error.orig_exc from None
