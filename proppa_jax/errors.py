"""How the package tells a user that something is wrong."""

import difflib
import inspect
import warnings
from collections.abc import Iterable


class ProppaError(ValueError):
    """Bad input: a model, data or an argument that cannot be used as given."""


class RunError(ProppaError):
    """The input was valid, but the run gave no result."""


class ProppaWarning(UserWarning):
    """Something that a user should know about a result, such as paths that failed."""


def notify(message: str) -> None:
    """Warn, pointing at the user's own line."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("proppa_jax.", "contextlib")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ProppaWarning, stacklevel=level)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known name, or else lists the known ones."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean '{by_folded[nearest[0]]}'?"
    names = list(by_folded.values())
    if not names:
        return "None is defined."
    return f"Known: {', '.join(names[:12])}{', ...' if len(names) > 12 else ''}."
