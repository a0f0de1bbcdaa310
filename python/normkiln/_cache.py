"""Keeps the libraries of @normkiln.op on disk. An entry is a checksum and a library, and is loaded from memory."""

import contextlib
import fcntl
import hashlib
import os
import stat
import warnings
from collections.abc import Callable
from pathlib import Path

from normkiln._symbols import users_line

_MOST_BYTES = 512 << 20


def _root() -> Path:
    users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return Path(os.environ.get("NORMKILN_CACHE_DIR") or users / "normkiln")


def _require_own(status: os.stat_result, owners: tuple[int, ...] = ()) -> None:
    if status.st_uid not in (os.geteuid(), *owners) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("others can write there, until you run chmod go-w on it")


def _open_folder(stack: contextlib.ExitStack) -> int:
    """All else goes through this descriptor, so nobody can swap the folder after the check."""
    root = _root()
    root.mkdir(0o700, parents=True, exist_ok=True)
    _require_own(root.stat(), owners=(0,))
    (own := root / f"ops-{os.geteuid()}").mkdir(0o700, exist_ok=True)
    folder = os.open(own, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    stack.callback(os.close, folder)
    _require_own(os.fstat(folder))
    return folder


def _checksum(name: str, library: bytes) -> bytes:
    return hashlib.sha256(name.encode() + library).digest()


def _read(folder: int, name: str) -> bytes | None:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError), open(os.open(name, flags, dir_fd=folder), "rb") as file:
        _require_own(os.fstat(file.fileno()))
        checksum, library = file.read(32), file.read()
        if checksum == _checksum(name, library):
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
            return library
    return None


def _write(folder: int, name: str, library: bytes) -> None:
    """The least recently used go first, and what a killed process left counts too."""
    room = _MOST_BYTES - len(library)
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat(follow_symlinks=False).st_mtime):
        if (room := room - entry.stat(follow_symlinks=False).st_size) < 0:
            os.unlink(entry.name, dir_fd=folder)
    part = f"{name}.{os.urandom(8).hex()}.part"
    try:
        with open(os.open(part, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
            file.write(_checksum(name, library) + library)
        os.replace(part, name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(part, dir_fd=folder)


def _mention(error: OSError) -> None:
    message = f"normkiln cannot keep compiled ops in {_root()}: {error}; NORMKILN_CACHE_DIR can name another folder"
    warnings.warn_explicit(message, UserWarning, *users_line())


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """Processes take turns at making, so that those that start together make it once."""
    name = hashlib.sha256(key.encode()).hexdigest()
    with contextlib.ExitStack() as stack:
        try:
            folder = _open_folder(stack)
        except OSError as error:
            _mention(error)
            return make()
        if library := _read(folder, name):
            return library
        with contextlib.suppress(OSError):  # a network's file system may have no locks, which only costs time
            fcntl.flock(folder, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a fork in the meantime would hold on to it
        if library := _read(folder, name):
            return library
        library = make()
        try:
            _write(folder, name, library)
        except OSError as error:
            _mention(error)
        return library
