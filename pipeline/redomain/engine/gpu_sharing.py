"""Shares GPUs among the jobs of one user on one machine, by the memory that each reserves.

A reservation is a held lock file, named after its size in bytes, so it ends with its process.
"""

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from redomain.utils.filesystem import create_lock, is_lock_held
from redomain.utils.progress import log_info

_POLL_SECONDS = 0.5


@contextmanager
def reserve_gpu(
    gpu_uuids: Sequence[str],
    required_bytes: int | None,
    max_job_count: int,
    get_free_bytes: Callable[[int], int],
) -> Iterator[int]:
    """Wait until a GPU can admit this job, and yield the index of the least busy one that can.

    Args:
        gpu_uuids: The visible GPUs.
        required_bytes: The job's estimated peak memory. None reserves a whole GPU.
        max_job_count: A fixed number of jobs per GPU, or 0 to limit them by memory.
        get_free_bytes: Returns the free memory of the GPU at an index. It is called for a GPU's
            first reservation, so the capacity excludes the memory of other programs.
    """
    lock_root = Path(tempfile.gettempdir(), f"redomain-{os.getuid()}")
    directories = [lock_root / gpu_uuid for gpu_uuid in gpu_uuids]

    def can_admit(directory: Path, reservations: list[int]) -> bool:
        if not reservations or max_job_count:
            return len(reservations) < (max_job_count or 1)
        capacity = int((directory / "capacity").read_text())
        return sum(reservations) + (required_bytes or capacity) <= capacity

    has_logged_wait = False
    while True:
        with create_lock(lock_root / "admission.lock"):
            reservations = list(map(_list_reservations, directories))
            available_indices = [
                i for i, path in enumerate(directories) if can_admit(path, reservations[i])
            ]
            if available_indices:
                index = min(available_indices, key=lambda i: len(reservations[i]))
                capacity_file = directories[index] / "capacity"
                if not reservations[index]:
                    capacity_file.parent.mkdir(exist_ok=True)
                    capacity_file.write_text(str(get_free_bytes(index)))
                reserved_bytes = required_bytes or int(capacity_file.read_text())
                lock_name = f"{reserved_bytes}-{uuid.uuid4().hex}.lock"
                reservation_lock = create_lock(directories[index] / lock_name).acquire()
                break
        if not has_logged_wait:
            log_info("Waiting for a free GPU. compute.jobs_per_gpu sets how many jobs share one.")
            has_logged_wait = True
        time.sleep(_POLL_SECONDS)
    with reservation_lock:
        yield index


def _list_reservations(directory: Path) -> list[int]:
    """Return the size in bytes of each active reservation, and delete stale lock files."""
    sizes = []
    for file in list(directory.glob("*.lock")):
        if is_lock_held(file):
            sizes.append(int(file.name.partition("-")[0]))
        else:
            file.unlink(missing_ok=True)
    return sizes
