"""Within-class variation of images, in several feature spaces (views)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.labellers.components.feature_extractor import compute_mean_and_deviation

_NEIGHBOUR_COUNT = 10
# Key of the first view projected without removing class means, used for the neighbour search.
_NEIGHBOUR_VIEW = "whole"
_MIN_IMAGES_PER_COMPONENT = 5  # with fewer, a regression could memorise any division


@dataclass(frozen=True)
class ClassResiduals:
    """Features minus their class means, with one row per source image.

    All statistics are estimated from the fitted images only.
    """

    views: dict[str, Tensor]  # principal components, with a total variance of 1 in each view
    class_offsets: Tensor  # [class, component]: the means subtracted from the views
    neighbours: Tensor  # [image, k]: nearest neighbours, as indices among the fitted images
    classes: Tensor
    fitted: Tensor


class Projection:
    """Projects each view onto the principal axes of its within-class variation.

    The constructor fits the axes. Calling the instance projects any batch of images.

    Args:
        features: The [image, feature] array of each view.
        components: The maximum number of components of each view.
        classes: Each image's class.
    """

    def __init__(
        self, features: dict[str, np.ndarray], components: dict[str, int], classes: np.ndarray
    ) -> None:
        labels, class_count = torch.tensor(classes), int(classes.max()) + 1
        component_fraction = min(
            1, len(classes) / _MIN_IMAGES_PER_COMPONENT / sum(components.values())
        )
        self._transforms: dict[str, tuple[str, Tensor, Tensor]] = {}  # (view, mean, axes)
        for name, component_count in components.items():
            values, mean, deviation = standardise_view(features[name])
            if _NEIGHBOUR_VIEW not in self._transforms:
                axes = compute_principal_axes(values, component_count)
                self._transforms[_NEIGHBOUR_VIEW] = name, mean, axes / deviation[:, None]
            values -= compute_class_means(values, labels, class_count)[labels]
            axes = compute_scaled_axes(values, max(2, int(component_count * component_fraction)))
            self._transforms[name] = name, mean, axes / deviation[:, None]

    def __call__(self, features: Mapping[str, Tensor | np.ndarray]) -> dict[str, Tensor]:
        return {
            name: (torch.as_tensor(features[view]).cpu() - mean) @ axes
            for name, (view, mean, axes) in self._transforms.items()
        }


def compute_class_residuals(
    projected: dict[str, Tensor], classes: np.ndarray, fitted: np.ndarray
) -> ClassResiduals:
    """Subtract the class means from `projected`, the `Projection` of every source image."""
    labels, mask = torch.tensor(classes), torch.tensor(fitted)
    means = {
        name: compute_class_means(values[mask], labels[mask], int(labels.max()) + 1)
        for name, values in projected.items()
        if name != _NEIGHBOUR_VIEW
    }
    views = {name: projected[name] - class_means[labels] for name, class_means in means.items()}
    offsets = torch.cat(list(means.values()), 1)
    return ClassResiduals(
        views, offsets, _find_nearest_neighbours(projected[_NEIGHBOUR_VIEW], mask), labels, mask
    )


def compute_class_means(values: Tensor, classes: Tensor, class_count: int) -> Tensor:
    """Return the [class, column] means of `values`. An empty class gets the overall mean."""
    sums = values.new_zeros(class_count, values.shape[1]).index_add_(0, classes, values)
    sizes = classes.bincount(minlength=class_count)[:, None]
    return torch.where(sizes > 0, sums / sizes, values.mean(0))


def compute_principal_axes(values: Tensor, count: int) -> Tensor:
    """Return the first `count` principal axes of the centred `values`, as columns."""
    with torch.random.fork_rng([]):  # svd_lowrank takes no generator
        torch.default_generator.manual_seed(0)
        return torch.svd_lowrank(values, min(count + 16, *values.shape), niter=3)[2][:, :count]


def compute_scaled_axes(values: Tensor, count: int) -> Tensor:
    """Return `compute_principal_axes`, scaled so that the components have a total variance of 1."""
    axes = compute_principal_axes(values, count)
    return axes / (values @ axes).square().sum(1).mean().sqrt().clamp_min(1e-6)


def standardise_view(features: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
    """Return a standardised copy of `features`, and its column means and standard deviations."""
    mean, deviation = map(torch.from_numpy, compute_mean_and_deviation(features))
    return (torch.from_numpy(features) - mean).div_(deviation), mean, deviation


def _find_nearest_neighbours(points: Tensor, fitted: Tensor) -> Tensor:
    """Return each point's nearest fitted points by cosine similarity, as indices among those."""
    points = F.normalize(points)
    fitted_points, fitted_indices = points[fitted], fitted.cumsum(0) - 1
    neighbour_count, neighbours = min(_NEIGHBOUR_COUNT, len(fitted_points) - 1), []
    for rows in torch.arange(len(points)).split(1024):
        similarity = points[rows] @ fitted_points.T
        similarity[fitted[rows], fitted_indices[rows][fitted[rows]]] = -2  # exclude self
        neighbours.append(similarity.topk(neighbour_count).indices)
    return torch.cat(neighbours)
