"""A sample of a labeller's image features, stored in a labels file's metadata."""

import base64
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from safetensors.numpy import load, save

from redomain.artifacts.headers import METADATA_KEY
from redomain.errors import RedomainError

_FEATURES_KEY = f"{METADATA_KEY}.features"
_COMPONENT_COUNT = 16


def pack_features(sample_mask: np.ndarray, features: np.ndarray | None) -> dict[str, str]:
    """Encode the leading principal components of `features` as parquet metadata (about 50 kB).

    Args:
        sample_mask: Boolean [row], true for the labels file's rows that `features` describes.
        features: [sampled row, feature], or None, which gives empty metadata.
    """
    if features is None:
        return {}
    left_vectors, singular_values, _ = np.linalg.svd(
        features - features.mean(0), full_matrices=False
    )
    components = (left_vectors * singular_values)[:, :_COMPONENT_COUNT] / max(
        singular_values[0], 1e-12
    )
    arrays: dict[str, np.ndarray] = {
        "rows": np.flatnonzero(sample_mask).astype(np.int32),
        "features": np.ascontiguousarray(components, np.float16),
    }
    return {_FEATURES_KEY: base64.b64encode(save(arrays)).decode()}


def unpack_features(labels_file: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the sampled row indices of `labels_file`, and their float32 features.

    Raises:
        RedomainError: The file stores no features.
    """
    if not (encoded := pq.read_schema(labels_file).metadata.get(_FEATURES_KEY.encode())):
        raise RedomainError(
            f"{labels_file} stores no features. Use labels from htcl, kmeans, eiil or kerhrm."
        )
    arrays = load(base64.b64decode(encoded))
    return arrays["rows"], arrays["features"].astype(np.float32)
