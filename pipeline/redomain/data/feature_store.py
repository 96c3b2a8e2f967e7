"""Arrays of per-image features on disk, addressed by image content."""

import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from redomain.errors import RedomainError
from redomain.utils.filesystem import write_atomically


class FeatureStore:
    """A directory of immutable shards, each with named [image, feature] arrays and their keys.

    Reading needs no lock, because shards are written atomically.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._shards: list[Path] = []
        self._locations: dict[str, tuple[int, int]] = {}  # key -> (shard index, row)

    def __contains__(self, key: str) -> bool:
        """Whether a shard holds `key`. The directory is listed only until a shard is known."""
        if not self._shards:
            self.find_missing([])
        return key in self._locations

    def find_missing(self, keys: Sequence[str] | np.ndarray) -> np.ndarray:
        """Return the index of the first occurrence of each key that no shard holds."""
        for shard in sorted(set(self.directory.glob("*.safetensors")) - set(self._shards)):
            try:
                with safe_open(shard, "np") as file:
                    shard_keys = file.metadata()["keys"].splitlines()
            except SafetensorError:  # truncated, so its images are computed again
                continue
            for row, key in enumerate(shard_keys):
                self._locations.setdefault(key, (len(self._shards), row))
            self._shards.append(shard)
        missing: dict[str, int] = {}
        for index, key in enumerate(keys):
            if key not in self._locations:
                missing.setdefault(key, index)
        return np.array(list(missing.values()), int)

    def add(self, keys: Sequence[str] | np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        """Write one shard. Each of `arrays` has one row per key."""
        with write_atomically(self.directory / f"{uuid.uuid4().hex}.safetensors") as file:
            save_file(dict(arrays), file, {"keys": "\n".join(keys)})

    def read(self, keys: Sequence[str] | np.ndarray, name: str) -> np.ndarray:
        """Return the float32 rows of the array `name` for `keys`, which must not be empty.

        Raises:
            RedomainError: A key is not in the store.
        """
        if len(self.find_missing(keys)):
            raise RedomainError(f"{self.directory} was deleted while in use. Repeat the command.")
        shard_indices, rows = np.array([self._locations[key] for key in keys]).T
        result = np.empty(0, np.float32)
        for shard_index in np.unique(shard_indices):
            with safe_open(self._shards[shard_index], "np") as file:
                array = file.get_tensor(name)
            if not result.size:
                result = np.empty((len(keys), array.shape[1]), np.float32)
            is_in_shard = shard_indices == shard_index
            result[is_in_shard] = array[rows[is_in_shard]]
        return result
