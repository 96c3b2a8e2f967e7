"""Random domains, as a control."""

import numpy as np

from redomain.labellers.division import Division, Sources


def divide(sources: Sources) -> Division:
    """Return random domains that are equal in size within each class."""
    rng, domains = np.random.default_rng(sources.seed), np.empty(len(sources.classes), int)
    for mask in (sources.fitted, ~sources.fitted):
        shuffled = rng.permutation(np.flatnonzero(mask))
        by_class = shuffled[np.argsort(sources.classes[shuffled], kind="stable")]
        domains[by_class] = np.arange(len(by_class)) % sources.count  # round-robin
    return Division(domains)
