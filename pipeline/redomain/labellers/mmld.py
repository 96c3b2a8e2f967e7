"""MMLD's domain discovery (Matsuura and Harada, 2020).

Clusters once, on the pretrained network. The original clusters again in every epoch.
"""

from sklearn.cluster import KMeans

from redomain.labellers.components.feature_extractor import (
    FeatureExtractor,
    select_moments,
    standardise_features,
)
from redomain.labellers.division import Division, Sources


def divide(
    sources: Sources, *, backbone: str = "resnet18", weights: str = "pretrained"
) -> Division:
    """Run k-means on the channel means and standard deviations of the first two stages."""
    extractor = FeatureExtractor(backbone, weights, sources.settings, sources.name)
    features = extractor.extract_features(
        sources.pixels(), lambda stages: select_moments(stages[:2])
    )
    features = standardise_features(features, sources.fitted)
    model = KMeans(sources.count, n_init=10, random_state=sources.seed)
    return Division(model.fit(features[sources.fitted]).predict(features))
