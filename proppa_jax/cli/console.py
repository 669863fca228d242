"""What the command says on standard error, and its exit status."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from proppa_jax.errors import ProppaError, ProppaWarning, RunError

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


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
    except KeyboardInterrupt:
        say("Interrupted.")
        os._exit(INTERRUPTED)  # a normal exit would wait for any loop that XLA is still running
