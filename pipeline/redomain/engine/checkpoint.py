"""Checkpoints from which an interrupted job resumes."""

import time
from pathlib import Path
from typing import Any

import torch

from redomain.utils.filesystem import write_atomically

_MAX_SAVE_TIME_FRACTION = 0.025  # of the wall-clock time


class Checkpoint:
    """Named sections of state in one file. An existing file is loaded into `sections`.

    Args:
        directory: The directory of `checkpoint.pt`.
        identity: The job's key. A file that was saved with a different key is ignored.
        interval_seconds: The minimum time between saves. Slow saves lengthen it, unless it is 0.
    """

    def __init__(self, directory: Path, identity: str, interval_seconds: float) -> None:
        self.file = directory / "checkpoint.pt"
        self.identity, self.interval_seconds = identity, interval_seconds
        self.sections: dict[str, Any] = {}
        if self.file.exists():
            contents = torch.load(self.file, map_location="cpu", weights_only=True)
            if contents["identity"] == identity:
                self.sections = contents["sections"]
        self._next_save_time = time.monotonic() + interval_seconds

    def is_due(self) -> bool:
        """Return whether the save interval has elapsed."""
        return time.monotonic() >= self._next_save_time

    def save(self, **transient_sections: Any) -> None:
        """Atomically write `sections` and `transient_sections`, which are not kept in memory."""
        start_time = time.monotonic()
        contents = {"identity": self.identity, "sections": self.sections | transient_sections}
        with write_atomically(self.file) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save(contents, file)
            except RuntimeError as error:  # torch masks the OSError of a full disk
                raise error.__context__ or error from None
        now = time.monotonic()
        min_interval = (now - start_time) / _MAX_SAVE_TIME_FRACTION if self.interval_seconds else 0
        self._next_save_time = now + max(self.interval_seconds, min_interval)
