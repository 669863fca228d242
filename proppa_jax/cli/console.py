"""What the command says on standard error, and its exit status."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from proppa_jax.errors import ProppaError, ProppaWarning, RunError

FAILED, BAD_INPUT, INTERRUPTED, TERMINATED = 1, 2, 130, 143


class _Terminated(KeyboardInterrupt):
    """SIGTERM."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def reporting() -> Iterator[None]:
    """Show notices and errors as plain sentences."""
    show = warnings.showwarning

    def show_notice(message: Any, category: type[Warning], *where: Any) -> None:
        if issubclass(category, ProppaWarning):
            say(f"Note: {message}")
        else:
            show(message, category, *where)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ProppaWarning)
            warnings.showwarning = show_notice  # type: ignore[assignment]
            yield
    except BrokenPipeError:
        os._exit(FAILED)  # the reader has left, so nothing can be flushed
    except (ProppaError, OSError, MemoryError) as error:
        say(f"Error: {error}")
        sys.exit(BAD_INPUT if isinstance(error, ProppaError) and not isinstance(error, RunError) else FAILED)
    except KeyboardInterrupt as stop:
        terminated = isinstance(stop, _Terminated)
        say(" ".join(["Terminated." if terminated else "Interrupted.", *getattr(stop, "__notes__", ())]))
        # A normal exit would wait for any loop that XLA is still running.
        os._exit(TERMINATED if terminated else INTERRUPTED)


@contextmanager
def resumable(checkpoint: Path | None) -> Iterator[None]:
    """Inside `reporting`, have Ctrl-C and SIGTERM say how to resume."""
    if checkpoint is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def terminate(*_: Any) -> None:
        raise _Terminated

    earlier = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except KeyboardInterrupt as stop:
        stop.add_note(f"To resume from the checkpoint in {checkpoint}, run the same command again.")
        raise
    finally:
        signal.signal(signal.SIGTERM, earlier)
