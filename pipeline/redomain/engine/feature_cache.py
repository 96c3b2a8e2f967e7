"""Features of a frozen backbone, computed once per image content, weights, size and precision.

Nothing here is fitted, so the features can be shared by every fold. The views are:

- `embedding`: the backbone's output.
- `late`, `middle`: the class token and mean patch token of deep and of intermediate stages.
- `early`: the mean and log standard deviation of the first stages.
- `peaks`: the maximum over positions in early stages, which responds to small marks.
- `pixels`: statistics of the camera and lighting.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from redomain.artifacts.job_keys import FeatureSource, compute_features_key
from redomain.batching.batches import DeviceImages
from redomain.config.settings import Settings
from redomain.data.feature_store import FeatureStore
from redomain.data.image_cache import CachedImages
from redomain.engine.stage_statistics import StageRecorder, StageStatistics, open_recorder
from redomain.nn.photometry import compute_photometry
from redomain.utils.filesystem import create_lock, get_cache_directory
from redomain.utils.progress import Progress

_BATCH_SIZE = 32
_SHARD_SIZE = 1024  # images; an interrupted job loses at most one shard
_BLOCK_SIZE = 8192
_FLOAT16_MAX = 65504.0


class FeatureCache:
    """The cached features of `source`, in the user's cache directory.

    Args:
        device: A device that the caller has acquired. If None, one is acquired when needed.
    """

    def __init__(
        self, source: FeatureSource, settings: Settings, device: torch.device | None = None
    ) -> None:
        self.source, self.settings, self.device = source, settings, device
        key = compute_features_key(source, settings, fetch=True)
        self.directory = get_cache_directory() / "features" / key
        self._store = FeatureStore(self.directory)

    def load(self, pixels: CachedImages, views: Sequence[str]) -> dict[str, np.ndarray]:
        """Return a float32 [image, feature] array per view, computing those that are not cached."""
        self.fill(pixels)
        return {view: self._store.read(self._get_keys(pixels), view) for view in views}

    def load_embeddings(self, pixels: CachedImages) -> Tensor:
        """Return the backbone's output for each image."""
        return torch.from_numpy(self.load(pixels, ["embedding"])["embedding"])

    def has_image(self, content_key: str, side: int) -> bool:
        """Return whether the image with this `CachedImages.content_keys` entry is cached."""
        return _format_key(content_key, side) in self._store

    def read_embeddings(self, content_keys: Sequence[str] | np.ndarray, side: int) -> Tensor:
        """Return the backbone's output for images that are cached, as `has_image` reports."""
        keys = [_format_key(key, side) for key in content_keys]
        return torch.from_numpy(self._store.read(keys, "embedding"))

    def iterate_blocks(
        self, pixels: CachedImages, views: Sequence[str]
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield what `load` returns for consecutive blocks of `pixels`, to bound memory."""
        for indices in _split_range(len(pixels), _BLOCK_SIZE):
            yield self.load(pixels.select(indices), views)

    def fill(self, pixels: CachedImages) -> None:
        """Compute and store the features of the images that are not cached."""
        keys = self._get_keys(pixels)
        if not len(self._store.find_missing(keys)):
            return
        # The device comes before the lock, since a caller may already hold one.
        with (
            open_recorder(self.source, self.settings, _SHARD_SIZE, self.device) as recorder,
            create_lock(self.directory / "lock"),
        ):
            # Another process may have computed them while this one waited.
            missing = self._store.find_missing(keys)
            for partial_file in self.directory.glob(".*.partial"):
                partial_file.unlink()
            progress = Progress("Computing features", len(missing), "images")
            for start in range(0, len(missing), _SHARD_SIZE):
                indices = missing[start : start + _SHARD_SIZE]
                images = DeviceImages(
                    pixels.select(indices), self.source.image_size, recorder.device
                )
                batches = []
                for batch in _split_range(len(indices), _BATCH_SIZE):
                    progress.update(start + int(batch[0]))
                    batches.append(_compute_batch(recorder, images, batch))
                arrays = {
                    view: np.concatenate([batch[view] for batch in batches]) for view in batches[0]
                }
                self._store.add(keys[indices], arrays)
            progress.close()

    @staticmethod
    def _get_keys(pixels: CachedImages) -> np.ndarray:
        return np.array([_format_key(key, pixels.side) for key in pixels.content_keys], object)


def _format_key(content_key: str, side: int) -> str:
    return f"{content_key} {side}"


def _split_range(count: int, size: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(size, count, size))


def _compute_batch(
    recorder: StageRecorder, device_images: DeviceImages, indices: np.ndarray
) -> dict[str, np.ndarray]:
    # Kernels round differently for other batch sizes. With padding, an image's features do not
    # depend on which other images were missing.
    images = device_images.load_plain(np.resize(indices, _BATCH_SIZE))
    embedding, stages = recorder(images)
    views = {
        name: values.clamp(-_FLOAT16_MAX, _FLOAT16_MAX).half()
        for name, values in compute_stage_views(stages).items()
    }
    views |= {"embedding": embedding, "pixels": compute_photometry(images)}
    return {name: values[: len(indices)].cpu().numpy() for name, values in views.items()}


def compute_stage_views(stages: list[StageStatistics]) -> dict[str, Tensor]:
    """Return the views that come from `stages`, or none for a network without known stages."""

    def select_stages(*twelfths: int) -> list[StageStatistics]:
        """Return the stages at the given depths, in twelfths of the network."""
        indices = {(depth * len(stages) - 1) // 12 for depth in twelfths}
        return [stages[index] for index in sorted(indices)]

    if not stages:
        return {}
    views: dict[str, list[tuple[Tensor, ...]]] = {
        "late": [(stage.summary, stage.mean) for stage in select_stages(8, 10, 12)],
        "middle": [(stage.summary, stage.mean) for stage in select_stages(3, 4, 5)],
        "early": [(stage.mean, (stage.deviation + 1e-3).log()) for stage in select_stages(1, 2)],
        "peaks": [(stage.maximum,) for stage in select_stages(1, 3)],
    }
    return {
        name: torch.cat([part for parts in by_stage for part in parts], 1)
        for name, by_stage in views.items()
    }
