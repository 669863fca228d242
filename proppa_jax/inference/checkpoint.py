"""The saved state of a job that may be killed.

    with open_checkpoint(folder, "batch", {**fingerprints.of_model(network), ...}, seed, is_fresh) as saved:
        state = saved.load() or first_state(saved.seed)
        while not finished(state):
            state = advanced(state)
            saved.keep(state)

A state is a tree (see `formats/trees.py`). Ctrl-C and SIGTERM raise a KeyboardInterrupt in the main thread,
and the last state that was kept is written on the way out. Under `jax.distributed` every process makes
the same calls and loads the same state, and only the first touches the folder.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from proppa_jax.errors import ProppaError, notify
from proppa_jax.executors.devices import agreed
from proppa_jax.formats import checkpoints, trees
from proppa_jax.inference.fingerprints import differences, incomparable

# A kill loses a tenth of an attempt's work, within these bounds in seconds.
_LOSS, _SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 0.2, 60.0
# However large the state or slow the disk, saving takes at most this share of the time.
_COST = 0.02


class Checkpoint:
    """With no folder it holds nothing, so a job needs no second way to run."""

    def __init__(self, folder: Path | None, header: Mapping[str, Any], state: Any) -> None:
        self.seed: int = header["seed"]
        self.stop_asked = False  # for other threads: whether the job is on its way out
        self._folder, self._header = folder, header
        self._loaded = self._kept = self._written = state
        self._began = self._next_save = time.monotonic()
        self._writing = threading.Lock()
        self._failure: Exception | None = None

    def load(self) -> Any:
        """The state that an earlier attempt left, or None."""
        return self._loaded

    def keep(self, state: Any) -> None:
        """Cheap: another thread writes the latest state when a save is due. Never change it afterwards."""
        self._kept = state
        if self._failure:
            raise self._failure
        if self.stop_asked:  # in another thread, or a finaliser swallowed the first
            raise KeyboardInterrupt

    def save(self, state: Any) -> None:
        """Write the state now."""
        self._kept = state
        self._flush()

    @property
    def due(self) -> bool:
        """Whether it is time to save. It reads the clock, so it must decide nothing else."""
        return self._folder is not None and time.monotonic() >= self._next_save

    def _flush(self, even_if_written: bool = False) -> None:
        with self._writing:
            state, start = self._kept, time.monotonic()
            if self._folder is None or (state is self._written and not even_if_written):
                return
            try:
                checkpoints.write(self._folder, trees.to_bytes({**self._header, "state": state}))
            except OSError as error:
                message = f"Cannot write the checkpoint in {self._folder}: {error.strerror or error}."
                if even_if_written:
                    raise ProppaError(f"{message} Choose another folder.") from None
                # A full disk is no reason to lose the run as well.
                self._next_save = start + _LONGEST_WAIT
                return notify(f"{message} The run goes on, and the last save stands.")
            self._written, now = state, time.monotonic()
            wait = min(max(_LOSS * (now - self._began), _SHORTEST_WAIT), _LONGEST_WAIT)
            self._next_save = now + (0 if state is None else max(wait, (now - start) / _COST))

    @contextmanager
    def _saving(self) -> Iterator[None]:
        ended = threading.Event()

        def save_when_due() -> None:
            try:
                while not ended.wait(_SHORTEST_WAIT / 4):
                    if self.due:
                        self._flush()
            except Exception as error:
                self._failure = error

        threading.Thread(target=save_when_due, daemon=True).start()
        try:
            self._flush(even_if_written=self._loaded is None)
            yield
        except ProppaError:
            # Input that was refused before any work must not bind the corrected run.
            if self._folder and self._kept is None:
                with suppress(OSError):
                    (self._folder / checkpoints.FILE).unlink()
            raise
        finally:
            self.stop_asked = True
            ended.set()
            try:
                self._flush()
            finally:
                with self._writing:
                    self._folder = None  # the lock is about to go, and other threads may still keep states


@contextmanager
def open_checkpoint(
    folder: str | os.PathLike[str] | None,
    job: str,
    fingerprints: Mapping[str, str],
    seed: int,
    seed_is_fresh: bool = False,
) -> Iterator[Checkpoint]:
    """Refuses a checkpoint of another job, or whose fingerprints or seed differ.

    Args:
        job: The public function's name.
        fingerprints: Texts, by names that can start "... has changed". See `fingerprints.py`.
        seed_is_fresh: Whether the user gave none. If so, the checkpoint's own takes its place.
    """
    header: dict[str, Any] = {"job": job, "seed": seed, "fingerprints": dict(fingerprints)}
    if folder is None:
        yield Checkpoint(None, header, None)
        return
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise ProppaError(f"checkpoint must be the path of a folder; found {folder!r}.")
    path = Path(folder).expanduser()
    with ExitStack() as stack:
        stored = _stored(path, stack) or {**header, "state": None}
        if seed_is_fresh:
            header["seed"] = stored["seed"]
        _check_same(path, stored, header)
        checkpoint = Checkpoint(None if jax.process_index() else path.absolute(), header, stored["state"])
        with _stopping_on_signals(checkpoint), checkpoint._saving():
            yield checkpoint


def _stored(folder: Path, stack: ExitStack) -> Any:
    """What the first process finds in the folder, or its reason for refusing it, in every process."""
    content = refusal = b""
    if jax.process_index() == 0:
        try:
            stack.enter_context(checkpoints.claimed(folder))
            content = checkpoints.read(folder) or b""
        except ProppaError as error:
            refusal = os.fsencode(str(error))
    if refusal := _from_first_process(refusal):
        raise ProppaError(os.fsdecode(refusal))
    try:
        return trees.from_bytes(content) if (content := _from_first_process(content)) else None
    except (KeyError, TypeError, ValueError) as error:
        raise ProppaError(
            f"The checkpoint in {folder} holds a state that this release does not know ({error}). "
            "Upgrade proppa_jax to resume it."
        ) from error


def _from_first_process(content: bytes) -> bytes:
    if jax.process_count() == 1 or not (size := agreed(len(content))):
        return content
    words = np.frombuffer(content.ljust(size + -size % 4), np.uint32)
    return np.asarray(multihost_utils.broadcast_one_to_all(words)).tobytes()[:size]


def _check_same(folder: Path, stored: Mapping[str, Any], header: Mapping[str, Any]) -> None:
    if stored["job"] != header["job"]:
        raise ProppaError(
            f"The checkpoint in {folder} belongs to {stored['job']}, not to {header['job']}. "
            f"{checkpoints.START_AFRESH}"
        )
    before, now = ({**each["fingerprints"], "the seed": str(each["seed"])} for each in (stored, header))
    if found := differences(before, now):
        raise ProppaError(
            f"The checkpoint in {folder} belongs to another run: {found}. {checkpoints.START_AFRESH}"
        )
    for name in incomparable(before, now):
        notify(f"The checkpoint is from other versions or devices, so {name} is taken to be unchanged.")


@contextmanager
def _stopping_on_signals(checkpoint: Checkpoint) -> Iterator[None]:
    """SIGTERM unwinds the job as Ctrl-C does, and then goes on to whatever would have received it."""
    received, earlier = set[int](), {}

    def stop(number: int, _: Any) -> None:
        # While the last save is written, only a repeated Ctrl-C breaks it off.
        breaks_off = not checkpoint.stop_asked or (number == signal.SIGINT and number in received)
        checkpoint.stop_asked = True
        received.add(number)
        if breaks_off:
            raise KeyboardInterrupt

    try:
        if threading.current_thread() is threading.main_thread():
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                earlier[signal.SIGINT] = signal.signal(signal.SIGINT, stop)
            if signal.getsignal(signal.SIGTERM) not in (None, signal.SIG_IGN):
                earlier[signal.SIGTERM] = signal.signal(signal.SIGTERM, stop)
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if signal.SIGTERM in received:
            signal.raise_signal(signal.SIGTERM)
    if received:
        raise KeyboardInterrupt
