"""Finds domains that follow the classes, and that a classifier would use in their place.

Clusters and class centroids in shallow features propose divisions, and a mixture model refines
each. The one that explains the most held-out errors is tested. See docs/shortcuts.md.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from redomain.artifacts.job_keys import build_labeller_source
from redomain.engine.feature_cache import FeatureCache
from redomain.labellers import given
from redomain.labellers.components.class_residuals import (
    compute_class_means,
    compute_scaled_axes,
    standardise_view,
)
from redomain.labellers.components.domain_mixture import (
    compute_separation,
    count_cells,
    merge_redundant_domains,
    refine_domains,
    renumber_domains,
)
from redomain.labellers.components.shortcut_evidence import ShortcutEvidence
from redomain.labellers.division import Candidate, Division, Sources

USES_FEATURE_CACHE = True
_VIEWS = ("middle", "early", "peaks")
_COMPONENT_COUNT = 32  # per view
_MIN_IMAGES_PER_COMPONENT = 4
_MAX_FITTED_IMAGES = 8000  # bounds time and memory; the rest are assigned like validation images
_MIN_FITTED_IMAGES = 50
_MIN_IMAGES_PER_CLASS = 10
_CLUSTER_COUNTS = (4, 8, 16)
_MAX_CENTROID_COUNT = 32
_DISTINCT_CLASS_COUNT = 2  # classes that each propose a division into themselves and the rest
_MIN_MINORITY_IMAGES = 5
_MIN_SEPARATION = 4.2  # standard deviations
_MIN_EXCESS_ERRORS = 3
_TESTED_CANDIDATE_COUNT = 3  # candidates, in order of the errors that they explain


def divide(
    sources: Sources,
    *,
    backbone: str = "vit_small_patch14_dinov2.lvd142m",
    weights: str = "pretrained",
) -> Division:
    """Return the domains of a shortcut. Without one, return the given domains unchanged."""
    unchanged = replace(given.divide(sources), shortcut={"found": False})
    fitted = sources.sample_fitted(_MAX_FITTED_IMAGES)
    class_count = sources.classes.max() + 1
    if fitted.sum() < max(_MIN_FITTED_IMAGES, _MIN_IMAGES_PER_CLASS * class_count):
        note = f"{fitted.sum():,} images in {class_count:,} classes are too few to find a shortcut."
        return replace(unchanged, note=note)
    cache = FeatureCache(
        build_labeller_source(backbone, weights, sources.settings), sources.settings
    )
    views = _load_projected_views(cache, sources, fitted)
    embeddings = cache.load_embeddings(sources.pixels().select(fitted))
    division = find_shortcut(
        views, embeddings, sources.classes, fitted, sources.given, sources.seed
    )
    return division if division.shortcut else replace(unchanged, candidates=division.candidates)


def find_shortcut(
    views: dict[str, Tensor],
    embeddings: Tensor,
    classes: np.ndarray,
    fitted: np.ndarray,
    given_domains: np.ndarray | None,
    seed: int,
) -> Division:
    """Return the first candidate that is a shortcut, or a division without a finding.

    Args:
        views: The principal components of every image, by view.
        embeddings: The backbone's output for the `fitted` images.
    """
    labels, mask = torch.tensor(classes), torch.tensor(fitted)
    evidence = ShortcutEvidence(embeddings, labels[mask], seed)
    points = torch.cat(list(views.values()), 1)[mask]

    def is_distinct(domains: Tensor) -> bool:
        """Reject a mere threshold on a class's own cue, since discounting that would hurt."""
        is_minority = evidence.mark_minority(domains)
        return bool(is_minority.sum() >= _MIN_MINORITY_IMAGES) and (
            compute_separation(points, labels[mask], domains, is_minority) >= _MIN_SEPARATION
        )

    divisions = [
        (origin, domains)
        for origin, domains in _propose_divisions(views, labels, mask, seed)
        if is_distinct(domains[mask])
    ]
    if given_domains is not None:
        divisions.insert(0, ("given", torch.tensor(given_domains)))
    scores = [evidence.count_excess_errors(domains[mask]) for _, domains in divisions]
    candidates = [
        Candidate(origin, domains.numpy(), None, round(score, 1))
        for (origin, domains), score in zip(divisions, scores, strict=True)
    ]
    for index in np.argsort(np.negative(scores), kind="stable")[:_TESTED_CANDIDATE_COUNT]:
        if scores[index] >= _MIN_EXCESS_ERRORS:
            finding = evidence.evaluate(divisions[index][1][mask])
            if finding["found"]:
                return Division(candidates[index].domains, candidates, shortcut=finding)
    return Division(np.zeros_like(classes), candidates)


def _load_projected_views(
    cache: FeatureCache, sources: Sources, fitted: np.ndarray
) -> dict[str, Tensor]:
    pixels = sources.pixels()
    cache.fill(pixels)
    transforms = {
        view: fit_projection(cache.load(pixels.select(fitted), [view])[view]) for view in _VIEWS
    }
    blocks = [
        {
            view: (torch.from_numpy(block[view]) - mean) @ axes
            for view, (mean, axes) in transforms.items()
        }
        for block in cache.iterate_blocks(pixels, _VIEWS)
    ]
    return {view: torch.cat([block[view] for block in blocks]) for view in _VIEWS}


def fit_projection(features: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the mean and the axes that give principal components with a total variance of 1."""
    values, mean, deviation = standardise_view(features)
    count = min(_COMPONENT_COUNT, len(values) // (_MIN_IMAGES_PER_COMPONENT * len(_VIEWS)))
    return mean, compute_scaled_axes(values, count) / deviation[:, None]


def _propose_divisions(
    views: dict[str, Tensor], classes: Tensor, fitted: Tensor, seed: int
) -> Iterator[tuple[str, Tensor]]:
    """Yield the origin of each candidate, and its domain for every image."""
    points, fitted_classes = torch.cat(list(views.values()), 1), classes[fitted]
    generator = torch.Generator().manual_seed(seed)
    initial = {
        f"{count} clusters": _cluster_points(views["middle"][fitted], count, generator)
        for count in _CLUSTER_COUNTS
    }
    # The class that an image resembles in shallow features is its domain if that is all they see.
    class_count = int(classes.max()) + 1
    whitened = {name: _whiten_points(view[fitted]) for name, view in views.items()}
    if class_count <= _MAX_CENTROID_COUNT:
        centroids = compute_class_means(whitened["middle"], fitted_classes, class_count)
        initial["class centroids"] = torch.cdist(whitened["middle"], centroids).argmin(1)
    for name in ("middle", "peaks"):
        centroids = compute_class_means(whitened[name], fitted_classes, class_count)
        for index in centroids.norm(dim=1).argsort(descending=True)[:_DISTINCT_CLASS_COUNT]:
            if name == "peaks" or class_count > 2:
                is_in_class = (fitted_classes == index).long()
                pair = compute_class_means(whitened[name], is_in_class, 2)
                initial[f"{name} of class {index}"] = torch.cdist(whitened[name], pair).argmin(1)
    for origin, domains in initial.items():
        domains = refine_domains(points, classes, fitted, domains)
        mapping = merge_redundant_domains(count_cells(fitted_classes, domains[fitted]))
        yield origin, mapping[domains]


def _whiten_points(points: Tensor) -> Tensor:
    return points / points.std(0).clamp_min(1e-6)


def _cluster_points(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Run k-means from random points. The mixture refines it, so one start is enough."""
    centres = points[torch.randperm(len(points), generator=generator)[:count]]
    for _ in range(20):
        clusters = torch.cdist(points, centres).argmin(1)
        centres = compute_class_means(points, clusters, count)
    return renumber_domains(clusters)
