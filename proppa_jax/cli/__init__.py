"""The `proppa` command, a thin layer over the API. JAX is imported only once a command runs."""

import sys
from collections.abc import Sequence
from pathlib import Path

from proppa_jax.cli.commands import ORIGINAL_FORM, app
from proppa_jax.cli.console import reporting
from proppa_jax.errors import ProppaError

_PLANNED = ("diagnose",)


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    with reporting():
        if words and words[0] in _PLANNED:
            raise ProppaError(f"The command '{words[0]}' is not built yet.")
    app([ORIGINAL_FORM, *words] if _is_original_form(words) else words, prog_name="proppa")


def _is_original_form(words: list[str]) -> bool:
    """It starts with the model, or with one of its two options."""
    if not words or words[0] in {command.name for command in app.registered_commands}:
        return False
    if words[0].startswith("-"):
        return words[0].startswith(("-o", "--out", "--seed"))
    return Path(words[0]).is_file() or not words[0].isalpha()
