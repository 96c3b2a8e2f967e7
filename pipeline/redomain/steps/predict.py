"""Classifies new images."""

from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from redomain.artifacts.hashing import compute_digest, hash_files_cached
from redomain.artifacts.overwrite import check_output_path, check_replaceable, write_frame_output
from redomain.config.settings import Overrides, resolve_settings
from redomain.data.unlabelled import list_image_paths
from redomain.engine import model_io
from redomain.engine.predictor import open_predictor
from redomain.utils.filesystem import PathLike


def predict(
    model: PathLike,
    images: PathLike,
    out: PathLike | None = None,
    settings: Overrides | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Classify an image, a directory or a manifest's paths, and write CSV or parquet to `out`.

    Returns:
        `path`, `prediction`, `confidence`, `ood_score` and `is_ood`. The last two are empty for
        a model without a novelty reference. A skipped image has only its path.

    Raises:
        RedomainError: `model` is not a model file, an image is unreadable and `skip_unreadable` is
            false, or `out` may not be replaced.
    """
    resolved = resolve_settings(settings)
    header = model_io.read_header(Path(model))  # reject a wrong file before reading any image
    root, paths = list_image_paths(Path(images).expanduser(), resolved.columns)
    if out:
        inputs = chain([model, images], (root / path for path in paths))
        check_output_path(Path(out), inputs, ".csv", ".parquet")
        provenance = {
            "model": header["identity"],
            "images": compute_digest(paths, hash_files_cached(root, paths)),
        }
        check_replaceable(Path(out), provenance, overwrite)
    with open_predictor(Path(model), resolved.compute) as predictor:
        predictions, _ = predictor.classify_files(
            root, paths, np.zeros(len(paths)), resolved.skip_unreadable
        )
    rows = pd.DataFrame({"path": paths}).join(predictions)
    if out:
        write_frame_output(Path(out), rows, provenance)
    return rows
