"""Text that a user wrote, and messages that point into it."""

import re
from dataclasses import dataclass
from pathlib import Path

from proppa_jax.errors import ProppaError, suggestion

# How much of a long line is shown on each side of the caret.
_MARGIN = 70


@dataclass(frozen=True, eq=False)
class Source:
    name: str
    text: str


@dataclass(frozen=True)
class Place:
    source: Source
    offset: int = 0

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.offset) + 1

    def around(self) -> tuple[str, str]:
        """This line's text before the place, and from it onward."""
        text = self.source.text
        return text[: self.offset].rpartition("\n")[2], text[self.offset :].partition("\n")[0]

    def __str__(self) -> str:
        if not self.source.text:
            return self.source.name
        return f"{self.source.name}, line {self.line}, column {len(self.around()[0]) + 1}"

    def error(self, message: str) -> ProppaError:
        before, after = (re.sub(r"\s", " ", half) for half in self.around())
        if not (before + after).strip():
            return ProppaError(f"{self}: {message}")
        before = before if len(before) <= _MARGIN else f"...{before[-_MARGIN:]}"
        after = after if len(after) <= _MARGIN else f"{after[:_MARGIN]}..."
        return ProppaError(f"{self}: {message}\n    {before}{after}\n    {' ' * len(before)}^")


def source_of(name: str, text: str) -> Source:
    return Source(name, re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")))


def read_source(path: Path, what: str) -> Source:
    try:
        return source_of(str(path), path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ProppaError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except FileNotFoundError:
        neighbours = sorted(other.name for other in path.parent.glob(f"*{path.suffix}") if other.is_file())
        hint = f" {suggestion(path.name, neighbours)}" if neighbours else ""
        raise ProppaError(f"The {what} {path} does not exist.{hint}") from None
    except (OSError, ValueError) as error:
        raise ProppaError(f"The {what} {path} cannot be read: {getattr(error, 'strerror', error)}.") from None
