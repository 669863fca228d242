"""One progress bar, for a terminal or a notebook."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn


class Bar:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._task = progress, progress.add_task("Compiling", total=None, detail="")

    def stage(self, description: str) -> None:
        self._progress.update(self._task, description=description, completed=0, total=1)

    def update(self, fraction: float, detail: str) -> None:
        self._progress.update(self._task, completed=min(fraction, 0.999), detail=detail)


@contextmanager
def progress_bar(shown: bool) -> Iterator[Bar]:
    """Nothing is drawn where the output is a file or a pipe, or by any process of a job but the first."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TextColumn("{task.fields[detail]}", markup=False),
        TimeElapsedColumn(),
    )
    visible = shown and (console.is_terminal or console.is_jupyter) and jax.process_index() == 0
    with Progress(*columns, console=console, transient=True, disable=not visible) as progress:
        yield Bar(progress)
