"""Names that must not collide."""

from collections.abc import Iterable

from proppa_jax.errors import ProppaError
from proppa_jax.formats import syntax
from proppa_jax.formats.parser import parse_value
from proppa_jax.formats.source import Source


class Names(set[str]):
    def fresh(self, wanted: str) -> str:
        """Take the name, with as many underscores after it as make it new."""
        while wanted in self:
            wanted += "_"
        self.add(wanted)
        return wanted


def is_name(text: str) -> bool:
    """Whether model text can spell this as a single name."""
    try:
        node = parse_value(Source("", text), [text])
    except ProppaError:
        return False
    return isinstance(node, syntax.Name) and node.name == text


def listed(names: Iterable[str], most: int = 6) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:most]) + (f" and {len(quoted) - most} more" if quoted[most:] else "")
