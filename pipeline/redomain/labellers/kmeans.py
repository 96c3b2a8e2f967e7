"""HTCL's ablation (Table 2): the candidate search with k-means as the pattern generator."""

import numpy as np
from sklearn.cluster import KMeans
from torch import Tensor

from redomain.labellers.components.candidate_search import SearchSchedule, search_candidates
from redomain.labellers.division import Division, Sources

SHARES_SETTINGS_WITH = "htcl"
TRAINS_BACKBONE = True
STARTS_FROM = "style"


def divide(sources: Sources) -> Division:
    """Run the search with the `stage1.htcl` options, and return the last candidate."""
    options = sources.settings.get_options("stage1", SHARES_SETTINGS_WITH)
    del options["generator_steps"]
    candidates = search_candidates(sources, SearchSchedule(**options), _cluster_features)
    last = candidates[-1]  # as in the authors' code
    return Division(last.domains, candidates, features=last.features)


def _cluster_features(features: Tensor, sources: Sources) -> np.ndarray:
    points = features.numpy()
    model = KMeans(sources.count, n_init=10, random_state=sources.seed)
    return model.fit(points[sources.fitted]).predict(points)
