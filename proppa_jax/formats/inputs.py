"""The table of an input, from a file, from model text or from Python."""

import re
from pathlib import Path

from proppa_jax.formats import syntax


def read_table(call: syntax.TableCall, name: str, folder: Path) -> syntax.Table:
    if ":" in call.argument:
        rows = [tuple(map(float, row.split(":"))) for row in call.argument.split(",")]
    else:
        lines = (folder / call.argument).read_text().strip().splitlines()[1:]
        rows = [tuple(map(float, re.split(r"[,\s]+", line))) for line in lines]
    times, levels = zip(*rows, strict=True)
    return syntax.Table(call.place, times, levels, call.function == "linear")
