"""Fills the feature cache, so that later steps only read it."""

import json
from pathlib import Path

from redomain.artifacts.job_keys import FeatureSource
from redomain.artifacts.overwrite import check_output_path, check_replaceable, write_output
from redomain.config.settings import Overrides
from redomain.data.dataset import Dataset
from redomain.engine.feature_cache import FeatureCache
from redomain.kinds import ImageSize, coerce_value
from redomain.utils.filesystem import PathLike, open_scratch_directory


def features(
    data: PathLike,
    out: PathLike,
    backbone: str | None = None,
    weights: str | None = None,
    image_size: int | None = None,
    settings: Overrides | None = None,
    overwrite: bool = False,
) -> Path:
    """Cache the features of every image, and write a JSON summary to `out`.

    `backbone`, `weights` and `image_size` default to the `train.*` settings. Other steps compute
    the features that they lack, so calling this first is optional.

    Returns:
        `out`.

    Raises:
        RedomainError: The weights or an image cannot be read, or `out` may not be replaced.
    """
    out, dataset = Path(out), Dataset(data, settings)
    train = dataset.settings.train
    size = coerce_value("image_size", image_size or train.image_size, ImageSize)
    source = FeatureSource(backbone or train.backbone, weights or train.weights, size)
    check_output_path(out, dataset.list_input_files(), ".json")
    cache = FeatureCache(source, dataset.settings)
    provenance = {"features": cache.directory.name, "data_fingerprint": dataset.fingerprint}
    check_replaceable(out, provenance, overwrite)
    with open_scratch_directory(out) as scratch_directory:
        readable = dataset.drop_unreadable(scratch_directory)
        paths = readable.samples["path"]
        pixels = readable.load_pixels(paths, train.image_size, scratch_directory)
        cache.fill(pixels.fit_preprocessing(~readable.mark_split("test")))
        summary = source._asdict() | {"images": len(paths), "directory": str(cache.directory)}
        write_output(out, f"{json.dumps(summary, indent=2)}\n".encode(), provenance)
    return out
