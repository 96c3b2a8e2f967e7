"""A linear classifier that reproduces a division from cached features, for images with no class."""

import base64
import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch
from safetensors.numpy import load, save

from redomain.artifacts import pretrained_weights
from redomain.artifacts.header_types import DomainClassifierHeader
from redomain.artifacts.headers import METADATA_KEY
from redomain.artifacts.job_keys import FeatureSource
from redomain.data.image_cache import CachedImages
from redomain.engine.feature_cache import FeatureCache
from redomain.labellers.components.class_residuals import compute_principal_axes, standardise_view
from redomain.nn.logistic_regression import fit_logistic_regression

_HEADER_KEY = f"{METADATA_KEY}.classifier"
_ARRAYS_KEY = f"{METADATA_KEY}.classifier_arrays"
_VIEWS = ("embedding", "middle", "early", "peaks", "pixels")
_COMPONENT_COUNT = 48  # per view
_MAX_FITTED_IMAGES = 3000
_MIN_IMAGES_PER_DOMAIN = 50


@dataclass(frozen=True)
class DomainClassifier:
    """The weights of each view, and how the features that they apply to are computed."""

    arrays: dict[str, np.ndarray]  # a [feature, domain] matrix per view, and `bias`
    header: DomainClassifierHeader

    @classmethod
    def fit(
        cls, cache: FeatureCache, pixels: CachedImages, domains: np.ndarray
    ) -> DomainClassifier:
        """Fit logistic regression on each view's principal components, and fold in the axes.

        Args:
            domains: Each image's domain, as an integer or a name.
        """
        names, codes = np.unique(domains, return_inverse=True)
        indices = _sample_images(codes)
        projections, components = {}, []
        for view in _VIEWS:
            features = cache.load(pixels.select(indices), [view])[view]
            values, mean, deviation = standardise_view(features)
            axes = compute_principal_axes(values, _COMPONENT_COUNT) / values.shape[1] ** 0.5
            projections[view] = mean, axes / deviation[:, None]
            components.append(values @ axes)
        weight, bias = fit_logistic_regression(
            torch.cat(components, 1), torch.tensor(codes[indices]), len(names)
        )
        view_weights, arrays = weight.split([part.shape[1] for part in components], 1), {}
        for (view, (mean, axes)), view_weight in zip(
            projections.items(), view_weights, strict=True
        ):
            arrays[view] = (axes @ view_weight.T).numpy()
            bias -= mean @ axes @ view_weight.T
        source = cache.source
        header: DomainClassifierHeader = {
            "domains": names.tolist(),
            "source": source._asdict(),
            "weights_fingerprint": compute_weights_fingerprint(source),
            "image_size": cache.settings.train.image_size,
            "preprocessing": asdict(pixels.preprocessing),
        }
        return cls(arrays | {"bias": bias.numpy()}, header)

    def predict(self, cache: FeatureCache, pixels: CachedImages) -> np.ndarray:
        """Return the most probable domain of each image."""
        views = [view for view in self.arrays if view != "bias"]
        logits = [
            sum((block[view] @ self.arrays[view] for view in sorted(views)), self.arrays["bias"])
            for block in cache.iterate_blocks(pixels, views)
        ]
        return np.array(self.header["domains"])[np.concatenate(logits).argmax(1)]

    def pack(self) -> dict[str, str]:
        """Encode the classifier as parquet metadata. A weights file is recorded by name only."""
        source = self.header["source"] | {"weights": Path(self.header["source"]["weights"]).name}
        encoded = base64.b64encode(save(self.arrays)).decode()
        return {_HEADER_KEY: json.dumps(self.header | {"source": source}), _ARRAYS_KEY: encoded}

    @classmethod
    def read(cls, labels_file: Path) -> DomainClassifier | None:
        """Return the classifier in the parquet file `labels_file`, if it has one."""
        metadata = pq.read_schema(labels_file).metadata
        if not (header := metadata.get(_HEADER_KEY.encode())):
            return None
        return cls(load(base64.b64decode(metadata[_ARRAYS_KEY.encode()])), json.loads(header))


def compute_weights_fingerprint(source: FeatureSource) -> str:
    """Return a digest of the backbone's weights, which are downloaded if they are missing."""
    return pretrained_weights.compute_fingerprint(source.backbone, source.weights, fetch=True)


def _sample_images(domains: np.ndarray) -> np.ndarray:
    """Return the sorted indices of a random sample, with enough images of each small domain."""
    shuffled = np.random.RandomState(0).permutation(len(domains))
    by_domain = (
        shuffled[domains[shuffled] == domain][:_MIN_IMAGES_PER_DOMAIN]
        for domain in range(domains.max() + 1)
    )
    return np.unique(np.concatenate([shuffled[:_MAX_FITTED_IMAGES], *by_domain]))
