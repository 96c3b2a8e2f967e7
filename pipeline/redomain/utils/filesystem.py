"""Atomic writes, file locks and the user cache. A killed job leaves no incomplete output file."""

import fcntl
import json
import os
import shutil
import stat
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout
from platformdirs import user_cache_path

from redomain.errors import RedomainError
from redomain.utils.progress import log_debug

PathLike = str | os.PathLike[str]
LEASE_SECONDS = 60.0


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        temporary_path.replace(path)
        log_debug(f"Wrote {path}")
    except OSError as error:
        if error.filename in (None, str(temporary_path)):  # ENOSPC has no filename
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def get_cache_directory() -> Path:
    """Return redomain's directory in the current XDG_CACHE_HOME or the platform's user cache."""
    return user_cache_path("redomain")


def load_or_compute[Value](name: str, compute: Callable[[], Value]) -> Value:
    """Return the JSON value cached as `name`. On a cache miss, call `compute` and cache that."""
    file = get_cache_directory() / name
    with suppress(OSError, ValueError):
        return json.loads(file.read_bytes())
    value = compute()
    with suppress(OSError):  # with a read-only cache, the value is recomputed next time
        write_text(file, json.dumps(value))
    return value


def get_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory` in POSIX form, after resolving symlinks."""
    return Path(os.path.relpath(path.resolve(), directory.resolve())).as_posix()


def make_writable(file: Path) -> None:
    """Replace a read-only file, such as a link into DVC's cache, with a writable copy."""
    if file.exists() and not file.stat().st_mode & stat.S_IWUSR:
        file_stat = file.stat()
        with write_atomically(file) as temporary_path:
            shutil.copyfile(file, temporary_path)
            os.utime(temporary_path, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8 and without newline translation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


@contextmanager
def open_scratch_directory(output_path: Path, scratch: PathLike | None = None) -> Iterator[Path]:
    """Lock and yield the scratch directory of the job that writes `output_path`.

    The directory is deleted on success and kept on failure, so that the job can resume. The lock
    is released when the process exits.

    Args:
        output_path: The job's output file.
        scratch: The parent of the scratch directory. Defaults to the parent of `output_path`.

    Raises:
        RedomainError: If `output_path` is a directory.
    """
    if output_path.is_dir():
        raise RedomainError(
            f"Output path {output_path} is a directory. Give the name of the file to write."
        )
    directory = get_lock_file(output_path, scratch).parent
    log_debug(f"Locking the scratch directory {directory}")
    with _acquire_lock(get_lock_file(output_path, scratch)):
        for stale_file in filter(Path.is_file, directory.glob(".*.partial")):
            stale_file.unlink()
        try:
            yield directory
        except Exception:
            if [entry.name for entry in directory.iterdir()] == ["lock"]:  # no checkpoint
                _remove_scratch_directory(directory)
            raise
        _remove_scratch_directory(directory)


def create_lock(file: Path, **options: Any) -> BaseFileLock:
    """Return a lock that is released when its holder exits, even without flock support.

    Without flock it is a lease that the holder renews, and that a process on any host can acquire
    after it expires. filelock's fallback would block indefinitely on a dead holder on another host.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    if _supports_flock(file.parent):
        return FileLock(file, **options)
    return SoftFileLease(file, lease_duration=LEASE_SECONDS, **options)


def _supports_flock(directory: Path) -> bool:
    with TemporaryFile(dir=directory, prefix=".") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:  # ENOSYS on Lustre, ENOLCK on NFS
            return False
    return True


def _acquire_lock(lock: Path) -> AbstractContextManager[object]:
    while True:
        with suppress(FileNotFoundError):  # the previous holder deleted the directory on completion
            return create_lock(lock).acquire()


def get_lock_file(output_path: Path, scratch: PathLike | None = None) -> Path:
    """Return the lock file in the scratch directory of the job that writes `output_path`."""
    return Path(scratch or output_path.parent, f".{output_path.name}.partial", "lock")


def is_lock_held(lock: Path) -> bool:
    """Return whether any process holds the file `lock`, without blocking."""
    if not lock.exists():
        return False
    try:
        if not _supports_flock(lock.parent):  # acquiring a lease would block for LEASE_SECONDS
            return time.time() - lock.stat().st_mtime < LEASE_SECONDS
        with FileLock(lock, blocking=False):
            return False
    except Timeout:
        return True
    except FileNotFoundError:
        return False


def _remove_scratch_directory(directory: Path) -> None:
    # Delete the lock last: after that, another process may own the directory.
    for entry in directory.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif entry.name != "lock":
            entry.unlink()
    (directory / "lock").unlink()
    with suppress(OSError):
        directory.rmdir()
