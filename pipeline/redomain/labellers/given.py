"""The dataset's own domain labels."""

import numpy as np

from redomain.labellers.division import Division, Sources


def divide(sources: Sources) -> Division:
    """Return the given domains, or a single domain if the data has none."""
    return Division(np.zeros(len(sources.classes), int) if sources.given is None else sources.given)
