"""A checkpoint's folder: one file that is replaced whole, and a lock that ends with its process.

The file is a line with the format's version, a line with the SHA-256 of the rest, and a tree (`trees.py`).
"""

import errno
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from proppa_jax.errors import ProppaError, notify
from proppa_jax.formats.results import atomically

FORMAT_VERSION = 1
FILE, LOCK = "proppa.checkpoint", "proppa.lock"
START_AFRESH = "To start afresh, name another folder or delete this one."

_MAGIC = b"proppa_jax checkpoint "
_UNFINISHED = f".{FILE}.*.part"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder if need be, and keep other runs out of it."""
    try:
        if folder.exists() and not folder.is_dir():
            raise ProppaError(f"A checkpoint needs a folder, and {folder} is a file.")
        folder.mkdir(parents=True, exist_ok=True)
        names = {path.name for path in folder.iterdir() if not path.match(_UNFINISHED)}
        if names and not names & {FILE, LOCK}:
            raise ProppaError(
                f"{folder} is not a checkpoint: it holds other files, such as '{min(names)}'. "
                "Name a new or empty folder."
            )
        lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    except OSError as error:
        raise ProppaError(f"Cannot keep a checkpoint in {folder}: {error.strerror}.") from error
    try:
        _take(lock, folder)
        for leftover in folder.glob(_UNFINISHED):
            leftover.unlink()
        yield
    finally:
        os.close(lock)


def read(folder: Path) -> bytes | None:
    """What was last written, if anything was."""
    try:
        title, _, rest = (folder / FILE).read_bytes().partition(b"\n")
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ProppaError(f"Cannot read the checkpoint in {folder}: {error.strerror}.") from error
    version, (digest, _, content) = title.removeprefix(_MAGIC), rest.partition(b"\n")
    if not (title.startswith(_MAGIC) and version.isdigit()):
        raise damaged(folder)
    if int(version) > FORMAT_VERSION:
        raise ProppaError(
            f"The checkpoint in {folder} has format {int(version)}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade proppa_jax to resume it."
        )
    if digest != _digest(content):
        raise damaged(folder)
    return content


def write(folder: Path, content: bytes) -> None:
    head = b"%s%d\n%s\n" % (_MAGIC, FORMAT_VERSION, _digest(content))
    atomically(folder / FILE, lambda temporary: temporary.write_bytes(head + content))


def damaged(folder: Path) -> ProppaError:
    return ProppaError(f"The checkpoint in {folder} is damaged. {START_AFRESH}")


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _take(lock: int, folder: Path) -> None:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(lock, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise ProppaError(
                f"Another run is using the checkpoint in {folder}. Wait for it, or name another folder."
            ) from None
        notify(f"The file system of {folder} has no locks, so nothing keeps a second run out of it.")
