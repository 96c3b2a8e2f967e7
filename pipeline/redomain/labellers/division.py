"""Input and output types of labellers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from redomain.artifacts.header_types import ShortcutFinding
from redomain.config.settings import Settings
from redomain.data.image_cache import CachedImages


@dataclass(frozen=True)
class Sources:
    """A labeller's input. Arrays have one entry per source image; the target is excluded."""

    classes: np.ndarray
    given: np.ndarray | None  # indices of the given domains, if the data has any
    fitted: np.ndarray  # mask of the images that the labeller may train on
    domains: int | None  # the requested or given number of domains
    seed: int
    pixels: Callable[[], CachedImages]  # decodes the images unless they are cached
    find_first_candidate: Callable[[], tuple[str, np.ndarray]]  # returns (origin, domains)
    settings: Settings
    name: str  # prefix of progress messages
    job_key: str  # identifies checkpoints
    scratch_directory: Path  # holds checkpoints
    load_metadata: Callable[[], pd.DataFrame] = pd.DataFrame  # `domain` and the manifest's columns
    shared_directory: Path | None = None  # outlives the job, and other jobs can read it

    @property
    def count(self) -> int:
        """The number of domains to produce, for a labeller that cannot infer it."""
        return self.domains or 2

    def sample_fitted(self, max_count: int) -> np.ndarray:
        """Return a mask of at most `max_count` fitted images, stratified by class."""
        shuffled = np.random.RandomState(0).permutation(np.flatnonzero(self.fitted))
        by_class = shuffled[np.argsort(self.classes[shuffled], kind="stable")]
        mask = np.zeros(len(self.fitted), bool)
        mask[by_class[np.arange(max_count) * len(by_class) // max_count]] = True
        return mask if len(by_class) > max_count else self.fitted

    @property
    def figure_sample(self) -> np.ndarray:
        """A mask of the images whose features the labels file stores for figures."""
        return self.sample_fitted(1000)

    @property
    def min_domain_size(self) -> int:
        """The minimum number of fitted images per domain: a domain's part of a stage 2 batch."""
        return min(32, max(2, int(self.fitted.sum()) // (4 * self.count)))


@dataclass(frozen=True)
class Candidate:
    """A division that a labeller evaluated, with its heterogeneity `H`."""

    origin: str
    domains: np.ndarray
    H: float | None  # None if no class has a pair of domains
    score: float | None = None  # the selection criterion, if it is not H
    features: np.ndarray | None = None  # `Sources.figure_sample` rows of the features that H used


@dataclass(frozen=True)
class Division:
    """A labeller's output."""

    domains: np.ndarray  # one per source image, fitted or not
    candidates: list[Candidate] = field(default_factory=list)  # all evaluated divisions
    note: str | None = None  # a caveat to show to the user
    features: np.ndarray | None = None  # `Sources.figure_sample` rows of the labeller's features
    shortcut: ShortcutFinding | None = None  # its `classes` are keyed by index


def merge_small_domains(
    domains: np.ndarray, features: np.ndarray, fitted: np.ndarray, smallest: int
) -> np.ndarray:
    """Merge each domain with fewer than `smallest` fitted images into the nearest other one.

    Distances are between the domains' centroids in `features`. Returns a new array.
    """
    domains = domains.copy()
    while len(present := np.unique(domains)) > 1:
        members = {domain: fitted & (domains == domain) for domain in present}
        smallest_domain = min(members, key=lambda domain: members[domain].sum())
        if members[smallest_domain].sum() >= smallest:
            break
        # A domain without fitted images is never a merge target.
        smallest_mask = (
            members.pop(smallest_domain)
            if members[smallest_domain].any()
            else domains == smallest_domain
        )
        centroid = features[smallest_mask].mean(0)
        distances = {
            domain: np.linalg.norm(features[mask].mean(0) - centroid)
            for domain, mask in members.items()
            if mask.any()
        }
        domains[domains == smallest_domain] = min(distances, key=lambda domain: distances[domain])
    return domains
