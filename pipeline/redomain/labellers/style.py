"""Domain discovery from within-class variation, without given domains or network training.

k-means proposes divisions from four views: three depths of a frozen network, and pixel statistics.
Self-training refines each, and an unsupervised score selects one. See docs/labels.md.
"""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from torch import Tensor

from redomain.artifacts.job_keys import build_labeller_source
from redomain.batching.sampling import Sampler
from redomain.data.labels_file import match_domains
from redomain.engine.feature_cache import FeatureCache
from redomain.kinds import IntAtLeastTwo
from redomain.labellers.components.class_residuals import (
    ClassResiduals,
    Projection,
    compute_class_residuals,
)
from redomain.labellers.components.domain_mixture import renumber_domains
from redomain.labellers.components.heterogeneity import compute_sampled_heterogeneity
from redomain.labellers.components.self_training import Quality, SelfTraining
from redomain.labellers.division import Candidate, Division, Sources
from redomain.utils.progress import Progress

USES_FEATURE_CACHE = True
_COMPONENT_COUNTS = {"late": 128, "middle": 96, "early": 48, "pixels": 40}
_MAX_FITTED_IMAGES = 20_000  # bounds memory; the rest are assigned like validation images
_FOLD_COUNT = 4
_EXTRA_CLUSTERS = 3  # k-means favours equal sizes, so small domains need extra clusters
_SCORE_TOLERANCE = 0.03  # proposals this close to the best score vote in the consensus
# Minimum gains per additional domain, and the minimum explained variance of the whole division.
_MIN_SEPARATION_GAIN = 0.2
_MIN_EXPLAINED_GAIN = 0.03
_MIN_EXPLAINED_TOTAL = 0.05


class _Proposal(NamedTuple):
    quality: Quality
    origin: str
    domains: Tensor  # one per fitted image


def divide(
    sources: Sources,
    *,
    backbone: str = "vit_small_patch14_dinov2.lvd142m",
    weights: str = "pretrained",
    most_domains: IntAtLeastTwo = 8,
) -> Division:
    """Cluster class residuals into `sources.domains` domains, or at most `most_domains` if None."""
    source = build_labeller_source(backbone, weights, sources.settings)
    sources = replace(sources, fitted=sources.sample_fitted(_MAX_FITTED_IMAGES))
    if not sources.classes.any():
        # Scores are cross-validated over classes, so random folds stand in for absent classes.
        folds = np.random.RandomState(0).permutation(len(sources.classes)) % _FOLD_COUNT
        sources = replace(sources, classes=folds)
    views = _load_projected_views(FeatureCache(source, sources.settings), sources)
    residuals = compute_class_residuals(views, sources.classes, sources.fitted)
    return choose_domain_count(residuals, sources, most_domains)


def _load_projected_views(cache: FeatureCache, sources: Sources) -> dict[str, Tensor]:
    """Return the principal components of each view, for every source image.

    Raw features (about 25 kB per image) are held in memory only for the fitted images.
    """
    pixels, names = sources.pixels(), list(_COMPONENT_COUNTS)
    cache.fill(pixels)
    projection = Projection(
        cache.load(pixels.select(sources.fitted), names),
        _COMPONENT_COUNTS,
        sources.classes[sources.fitted],
    )
    blocks = [projection(block) for block in cache.iterate_blocks(pixels, names)]
    return {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}


def choose_domain_count(residuals: ClassResiduals, sources: Sources, most_domains: int) -> Division:
    """Build a consensus division for each domain count, and select one.

    Args:
        residuals: Class residuals of every source image.
        sources: If `sources.domains` is set, only that count is evaluated.
        most_domains: The largest count to evaluate otherwise.

    Returns:
        The selected division, with a note if no count meets the thresholds.
    """
    self_training, classes = SelfTraining(residuals), sources.classes[sources.fitted]
    counts = [sources.domains] if sources.domains else list(range(2, most_domains + 1))
    proposals: dict[int, list[_Proposal]] = {count: [] for count in counts}
    for origin, domains in _generate_proposals(self_training, counts, sources):
        if (count := _count_domains(domains)) in counts:
            proposals[count].append(
                _Proposal(self_training.compute_quality(domains), origin, domains)
            )

    consensus_by_count = {}
    for count, count_proposals in proposals.items():
        # Unless the count was requested, reject domains that consist of a few outliers.
        min_size = max(
            sources.min_domain_size, 0 if sources.domains else len(classes) / (4 * count)
        )
        plausible = [
            proposal
            for proposal in count_proposals
            if proposal.domains.bincount().min() >= min_size
            and self_training.spans_classes(proposal.domains)
        ]
        if eligible := plausible or (count_proposals if sources.domains else []):
            consensus_by_count[count] = _build_consensus(eligible, self_training)
            count_proposals.append(consensus_by_count[count])
    qualities = {count: proposal.quality for count, proposal in consensus_by_count.items()}
    supported_count = _select_domain_count(
        qualities, len(classes), is_requested=bool(sources.domains)
    )
    selected = consensus_by_count.get(sources.domains or supported_count)

    sampler = Sampler(np.zeros_like(classes), classes, min(64, len(classes)), 0, sources.count)
    candidates, selected_domains = [], np.zeros(len(sources.classes), int)
    for proposal in chain(*proposals.values()) if sources.domains else consensus_by_count.values():
        all_domains = self_training.predict_domains(proposal.domains).index_put(
            (residuals.fitted,), proposal.domains
        )
        heterogeneity = compute_sampled_heterogeneity(
            self_training.features, proposal.domains.numpy(), sampler
        )
        candidates.append(
            Candidate(proposal.origin, all_domains.numpy(), heterogeneity, proposal.quality.score)
        )
        if proposal is selected:
            selected_domains = candidates[-1].domains
    outcome = "these domains differ little" if selected else "all images are in one domain"
    note = None if supported_count > 1 else f"No domain structure was found: {outcome}."
    return Division(selected_domains, candidates, note)


def _build_consensus(proposals: list[_Proposal], self_training: SelfTraining) -> _Proposal:
    """Return the majority vote of the best proposal and similar ones, to reduce variance."""
    best = max(proposals, key=lambda proposal: proposal.quality)
    votes = F.one_hot(best.domains).float() / 2  # half a vote, to break ties
    for proposal in proposals:
        domain_mapping = torch.tensor(match_domains(proposal.domains.numpy(), best.domains.numpy()))
        agreement = (domain_mapping[proposal.domains] == best.domains).float().mean()
        if agreement > 0.9 and proposal.quality.score > best.quality.score - _SCORE_TOLERANCE:
            votes += F.one_hot(domain_mapping[proposal.domains])
    domains = self_training.refine(renumber_domains(votes.argmax(1)))
    if _count_domains(domains) < _count_domains(best.domains):
        domains = best.domains
    domains = self_training.assign_single_domain_classes(
        self_training.reassign_missing_classes(domains)
    )
    return _Proposal(self_training.compute_quality(domains), f"consensus on {best.origin}", domains)


def _select_domain_count(
    qualities: dict[int, Quality], image_count: int, is_requested: bool
) -> int:
    """Increase the domain count while separation and explained variance gain their thresholds."""
    selected_count, baseline = 1, Quality(0, 0, 0)
    for count, quality in qualities.items():
        # A requested count needs only the gain of one additional domain.
        added_count = 1 if is_requested else count - selected_count
        # Offsets the selection bias of the best of many proposals on a small sample.
        small_sample_margin = 20 * added_count / image_count
        if (
            quality.separation - baseline.separation
            >= added_count * _MIN_SEPARATION_GAIN + small_sample_margin
            and quality.explained - baseline.explained >= added_count * _MIN_EXPLAINED_GAIN
            and quality.explained >= _MIN_EXPLAINED_TOTAL
        ):
            selected_count, baseline = count, quality
    return selected_count


def _count_domains(domains: Tensor) -> int:
    return int(domains.max()) + 1


def _generate_proposals(
    self_training: SelfTraining, counts: list[int], sources: Sources
) -> Iterator[tuple[str, Tensor]]:
    """Yield (origin, domains) from k-means on each view, refined by self-training."""
    fitted, views = self_training.residuals.fitted, self_training.residuals.views
    seed = sources.seed
    progress = Progress(sources.name, len(views), "views clustered")
    for view_index, (name, view) in enumerate(views.items()):
        progress.update(view_index)
        top_components = view[fitted, :12]
        # Whitening exposes clusters that are separated along low-variance components.
        for origin, points in {
            name: view[fitted, :32],
            f"{name}, whitened": top_components / top_components.std(0).clamp_min(1e-6),
        }.items():
            for count in counts[:4]:
                initial = _cluster_points(points, count, seed)
                refined = self_training.refine(initial)
                yield origin, refined if refined.max() == initial.max() else initial
            domains = self_training.refine(
                _cluster_points(points, counts[-1] + _EXTRA_CLUSTERS, seed)
            )
            while _count_domains(domains) > counts[0]:
                domains = self_training.refine(self_training.merge_best_pair(domains))
                yield f"{origin}, merged", domains


def _cluster_points(points: Tensor, count: int, seed: int) -> Tensor:
    model = KMeans(min(count, len(points)), n_init=6, random_state=seed)
    # Duplicate images can give fewer than `count` clusters.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return renumber_domains(torch.tensor(model.fit_predict(F.normalize(points).numpy())))
