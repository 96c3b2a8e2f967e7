"""FVD's Figure 4: the images nearest to each domain's prototypes, and to some variations."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from redomain.planning.plan import Row
from redomain.planning.table_specs import TableSpec
from redomain.reporting.figures.canvas import hide_axes
from redomain.reporting.figures.features import compute_run_features

_MAX_IMAGES = 3000
_MAX_CLASSES = 7
_MAX_DOMAINS = 4
_ANCHOR_COUNT = 4
_NEIGHBOUR_COUNT = 3


def draw_neighbours(spec: TableSpec, rows: list[Row]) -> Figure:
    """Show nearest neighbours among the training images, in the first row's feature space."""
    samples, features, images = compute_run_features(rows[0], ["train"], _MAX_IMAGES)
    samples["domain"] = samples["domain"].fillna("sources")
    grouped_features = pd.DataFrame(features).groupby([samples["class_name"], samples["domain"]])
    domain_prototypes = grouped_features.mean()  # Eq. 3
    class_prototypes = domain_prototypes.groupby(level="class_name").mean()
    variations = features - class_prototypes.loc[samples["class_name"]].to_numpy()  # Eq. 4

    figure = Figure(figsize=(12, 5.6))
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[7, 4.4])[0]
    left.suptitle("The image of each domain nearest to that domain's prototype")
    classes = class_prototypes.index[:_MAX_CLASSES]
    domains = sorted(set(samples["domain"]))[:_MAX_DOMAINS]
    grid = left.subplots(len(domains), len(classes), squeeze=False)
    for (row_index, column_index), axes in np.ndenumerate(grid):
        class_name, domain = classes[column_index], domains[row_index]
        hide_axes(axes, "" if row_index else class_name).set_ylabel("" if column_index else domain)
        if (class_name, domain) in domain_prototypes.index:
            prototype = domain_prototypes.loc[(class_name, domain)].to_numpy()
            domain_indices = np.flatnonzero(samples["domain"] == domain)
            indices = domain_indices[_find_nearest(features[domain_indices], prototype, 1)]
            axes.imshow(images.read(indices)[0])

    right.suptitle("An anchor, and the nearest by variation")
    column_count = 1 + _NEIGHBOUR_COUNT  # an anchor is its own nearest neighbour
    for anchor_index, axes_row in enumerate(right.subplots(_ANCHOR_COUNT, column_count)):
        indices = _find_nearest(variations, variations[anchor_index % len(samples)], column_count)
        for axes, index, image in zip(axes_row, indices, images.read(indices), strict=False):
            hide_axes(axes, samples["class_name"][index]).imshow(image)
    return figure


def _find_nearest(points: np.ndarray, query: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` points nearest to `query`, by Euclidean distance."""
    return np.square(points - query).sum(1).argsort()[:count]
