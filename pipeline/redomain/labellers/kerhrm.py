"""KerHRM's clustering (Liu et al., 2021): domains differ in how features predict the class.

This adaptation to images fits ridge regressors on principal components of frozen features. The
original fits L1 regressors on neural tangent features.
"""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge

from redomain.kinds import PositiveInt
from redomain.labellers.components.feature_extractor import (
    FeatureExtractor,
    select_last_stage,
    standardise_features,
)
from redomain.labellers.division import Division, Sources

_ITERATIONS_PER_ROUND = 20


def divide(
    sources: Sources,
    *,
    backbone: str = "resnet18",
    weights: str = "pretrained",
    components: PositiveInt = 64,
    rounds: PositiveInt = 5,
) -> Division:
    """Cluster the principal components of frozen features with `cluster_samples`."""
    extractor = FeatureExtractor(backbone, weights, sources.settings, sources.name)
    features = standardise_features(
        extractor.extract_features(sources.pixels(), select_last_stage), sources.fitted
    )
    fitted_features = features[sources.fitted]
    pca = PCA(min(components, *fitted_features.shape), random_state=0).fit(fitted_features)
    reduced = pca.transform(features)
    targets = np.eye(sources.classes.max() + 1, dtype=np.float32)[sources.classes]
    return Division(
        cluster_samples(reduced, targets, sources, rounds), features=reduced[sources.figure_sample]
    )


def cluster_samples(
    features: np.ndarray, targets: np.ndarray, sources: Sources, rounds: int
) -> np.ndarray:
    """Alternate between fitting a regressor per cluster and assigning samples to the best one.

    Args:
        features: [image, component].
        targets: [image, class] one-hot labels.
        sources: Provides the fitted mask, the cluster count and the seed.
        rounds: Number of clusterings. Each projects one invariant direction out of `features`.
    """
    fitted, domains = sources.fitted, np.zeros(len(features), int)
    domains[fitted] = np.random.default_rng(sources.seed).permutation(fitted.sum()) % sources.count
    # Centre the targets and omit the intercept, which would fit a single-class cluster exactly.
    targets = targets - targets[fitted].mean(0)
    for _ in range(rounds):
        for _ in range(_ITERATIONS_PER_ROUND):
            members = [fitted & (domains == domain) for domain in np.unique(domains[fitted])]
            regressors = [
                Ridge(fit_intercept=False).fit(features[mask], targets[mask]) for mask in members
            ]
            errors = [
                np.square(regressor.predict(features).reshape(targets.shape) - targets).sum(1)
                for regressor in regressors
            ]
            domains = np.argmin(errors, 0)
        # The direction that the regressors share is invariant: remove it for the next round.
        mean_coefficients = np.atleast_2d(np.mean([regressor.coef_ for regressor in regressors], 0))
        direction = np.linalg.svd(mean_coefficients, full_matrices=False)[2][0]
        features = features - np.outer(features @ direction, direction)
    return domains
