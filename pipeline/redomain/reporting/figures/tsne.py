"""Embeds feature vectors in two dimensions."""

import numpy as np
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE


def compute_tsne(features: np.ndarray) -> np.ndarray:
    """Return the seeded t-SNE of `features` as (N, 2), after PCA to at most 32 dimensions."""
    components = PCA(min(32, *features.shape), random_state=0).fit_transform(features)
    perplexity = min(30, (len(components) - 1) / 3)
    return TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(components)
