"""Refines and scores divisions by predicting each image's domain from the other images.

The model is additive: features = class mean + domain shift + noise. A domain may therefore lack
some classes, and a division that only reproduces the classes explains no variance.
"""

from itertools import combinations
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.labellers.components.class_residuals import ClassResiduals, compute_class_means
from redomain.labellers.components.domain_mixture import renumber_domains

_RIDGE_PENALTY = 1e-3
_VOTE_VARIANCE_FLOOR = 0.03  # stops a unanimous neighbour vote from outweighing the regression
_MAX_ITERATIONS = 25
_MAX_MERGE_CANDIDATES = 6
_CLASS_FOLD_COUNT = 8
_DOMINANCE_THRESHOLD = 0.9  # a domain or class above this fraction counts as the only one
# The score saturates at this ratio of total to within-domain variance.
_VARIANCE_RATIO_CAP = 10
# Favours shifts in the first view (the late layers), since those affect a classifier.
_FIRST_VIEW_WEIGHT = 8
# Favours shifts that explain much variance over artefacts such as a frame around a few images.
_EXPLAINED_VARIANCE_WEIGHT = 0.25
# Penalises I(domain; class): a pose or backdrop that only some classes have is seldom a domain.
_CLASS_INFORMATION_WEIGHT = 3


class Quality(NamedTuple):
    """Unsupervised metrics of a division. Instances are ordered by `score` first."""

    score: float  # ranks divisions with the same domain count
    # Log-likelihood gain, in nats per image, of one Gaussian per domain over a single Gaussian,
    # minus the entropy of the domain labels. About 0 for a split of a single cluster.
    separation: float
    explained: float  # fraction of the within-class variance, averaged over the views


class SelfTraining:
    """Refines and scores divisions by ridge regression on class residuals.

    Every `domains` argument has one entry per fitted image, numbered consecutively from 0.
    """

    def __init__(self, residuals: ClassResiduals) -> None:
        self.residuals = residuals
        self.all_features = torch.cat(list(residuals.views.values()), 1)
        self.features = self.all_features[residuals.fitted]
        self.classes = residuals.classes[residuals.fitted]
        image_count, width = self.features.shape
        gram = self.features.T @ self.features + _RIDGE_PENALTY * image_count * torch.eye(width)
        self.solver = torch.linalg.solve(gram, self.features.T)  # ridge weights = solver @ targets
        self.leverage = (self.features * self.solver.T).sum(1, keepdim=True)
        # Per fold of whole classes: (row indices, features, inverse Gram matrix of other rows).
        self.folds = []
        for fold in (self.classes % _CLASS_FOLD_COUNT).unique():
            rows = (self.classes % _CLASS_FOLD_COUNT == fold).nonzero().flatten()
            held_out = self.features[rows]
            self.folds.append((rows, held_out, (gram - held_out.T @ held_out).inverse()))

    def refine(self, domains: Tensor) -> Tensor:
        """Reassign images until fewer than 0.1% change domain. Empty domains are removed."""
        for _ in range(_MAX_ITERATIONS):
            previous = domains
            domains = renumber_domains(self.predict_domains(previous, fitted_only=True))
            if (domains != previous).float().mean() < 0.001:
                break
        return domains

    def predict_domains(self, domains: Tensor, fitted_only: bool = False) -> Tensor:
        """Return the most likely domain of each source image, or of each fitted image.

        Linear discriminant analysis combines two predictors, weighted by their reliability: a ridge
        regression on all views, and the neighbours' vote. Neither uses the image's own domain.
        """
        residuals, fitted = self.residuals, self.residuals.fitted
        memberships, proportions, membership_residuals = self._compute_memberships(domains)
        predicted = self._predict_leave_one_out(membership_residuals)
        classes, neighbours = self.classes, residuals.neighbours[fitted]
        fitted_rows: slice | Tensor = slice(None)
        shifts = _estimate_domain_shifts(membership_residuals, predicted)
        if not fitted_only:
            classes, neighbours = residuals.classes, residuals.neighbours
            fitted_rows = fitted
            weights = self.solver @ membership_residuals
            predicted = (self.all_features @ weights).index_put((fitted,), predicted)
        # Add back the domain shifts that were subtracted as part of each class mean.
        scores, votes = predicted + proportions[classes] @ shifts, memberships[neighbours].mean(1)
        predictors = torch.cat([scores[:, 1:], votes[:, 1:]], 1).double()  # column 0 is redundant

        sizes = memberships.sum(0).double()
        centroids = memberships.T.double() @ predictors[fitted_rows] / sizes[:, None]
        errors = predictors[fitted_rows] - centroids[domains]
        variance_floor = (
            torch.tensor([1e-5, _VOTE_VARIANCE_FLOOR]).repeat_interleave(len(sizes) - 1).diag()
        )
        directions = torch.linalg.solve(
            errors.T @ errors / len(domains) + variance_floor, centroids.T
        )
        discriminants = predictors @ directions - (centroids.T * directions).sum(0) / 2
        return (discriminants + sizes.log()).argmax(1)

    def compute_quality(self, domains: Tensor) -> Quality:
        """Score `domains` on held-out classes, so that a subclass does not count as a domain."""
        memberships, proportions, membership_residuals = self._compute_memberships(domains)
        predicted = self._predict_held_out_classes(membership_residuals)[:, 1:]
        total = _compute_covariance(predicted)
        shifts = _estimate_domain_shifts(membership_residuals, predicted)
        within = _compute_covariance(predicted - membership_residuals @ shifts)
        # Marginal entropy: conditioning on the class would reward single-domain classes.
        label_entropy = torch.special.entr(memberships.mean(0)).sum()
        explained = self._compute_explained_variance(membership_residuals)

        information_gain = (total.logdet() - within.logdet()) / 2
        capped_gain = (total.logdet() - (within + total / _VARIANCE_RATIO_CAP).logdet()) / 2
        score = capped_gain - label_entropy / 2 + _FIRST_VIEW_WEIGHT * explained[0]
        score += _EXPLAINED_VARIANCE_WEIGHT * explained.mean().clamp_min(1e-3).log()
        entropy_given_class = torch.special.entr(proportions).sum(1)[self.classes].mean()
        score -= _CLASS_INFORMATION_WEIGHT * (label_entropy - entropy_given_class)
        return Quality(
            float(score), float(information_gain - label_entropy), float(explained.mean())
        )

    def merge_best_pair(self, domains: Tensor) -> Tensor:
        """Return the best-scoring merge of two domains, among the closest pairs."""
        membership_residuals = self._compute_memberships(domains)[2]
        predicted = self._predict_held_out_classes(membership_residuals)
        shifts = _estimate_domain_shifts(membership_residuals, predicted[:, 1:])
        precision = (
            _compute_covariance(predicted[:, 1:] - membership_residuals @ shifts).inverse().float()
        )

        def compute_squared_distance(pair: tuple[int, int]) -> float:
            difference = shifts[pair[0]] - shifts[pair[1]]
            return float(difference @ precision @ difference)

        pairs = sorted(combinations(range(len(shifts)), 2), key=compute_squared_distance)
        merges = (
            renumber_domains(domains.where(domains != source, target))
            for source, target in pairs[:_MAX_MERGE_CANDIDATES]
        )
        return max(merges, key=self.compute_quality)

    def reassign_missing_classes(self, domains: Tensor) -> Tensor:
        """Seed each domain with images of the classes it lacks, and keep changes that score better.

        `refine` cannot restore a class that has left a domain, because the class mean absorbs the
        domain's shift.
        """
        for domain in range(int(domains.max()) + 1):
            memberships, proportions, membership_residuals = self._compute_memberships(domains)
            domain_scores = self._predict_held_out_classes(membership_residuals)[:, domain]
            domain_fraction = memberships[:, domain].mean()
            candidate = domains.clone()
            for missing_class in (proportions[:, domain] < domain_fraction / 5).nonzero():
                rows = (self.classes == missing_class).nonzero().flatten()
                top_indices = domain_scores[rows].topk(int(domain_fraction * len(rows))).indices
                candidate[rows[top_indices]] = domain
            if not candidate.equal(domains):
                candidate = self.refine(renumber_domains(candidate))
                if candidate.max() == domains.max():
                    domains = max(domains, candidate, key=self.compute_quality)
        return domains

    def assign_single_domain_classes(self, domains: Tensor) -> Tensor:
        """Assign each class that lies in a single domain to the domain nearest to its mean.

        The residuals of such a class hold no domain shift, so only its mean identifies the domain.
        """
        memberships, proportions, membership_residuals = self._compute_memberships(domains)
        is_single_domain = (proportions.amax(1) > _DOMINANCE_THRESHOLD)[self.classes]
        reference_memberships = memberships[~is_single_domain]
        if not reference_memberships.any(0).all():
            return domains
        weights = self.solver @ membership_residuals
        means = self.residuals.class_offsets @ weights
        uncentred = (self.features @ weights + means[self.classes])[~is_single_domain]
        centroids = reference_memberships.T @ uncentred / reference_memberships.sum(0)[:, None]
        nearest_domains = torch.cdist(means, centroids).argmin(1)[self.classes]
        return nearest_domains.where(
            is_single_domain & (domains == proportions.argmax(1)[self.classes]), domains
        )

    def spans_classes(self, domains: Tensor) -> bool:
        """Return whether no domain is dominated by a single class."""
        memberships = F.one_hot(domains).float()
        counts = memberships.new_zeros(int(self.classes.max()) + 1, memberships.shape[1])
        class_fractions = counts.index_add_(0, self.classes, memberships) / memberships.sum(0)
        return bool(class_fractions.max() <= _DOMINANCE_THRESHOLD)

    def _compute_memberships(self, domains: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return one-hot domains, each class's domain proportions, and their difference."""
        memberships = F.one_hot(domains).float()
        proportions = compute_class_means(
            memberships, self.classes, int(self.residuals.classes.max()) + 1
        )
        return memberships, proportions, memberships - proportions[self.classes]

    def _compute_explained_variance(self, membership_residuals: Tensor) -> Tensor:
        """Return the fraction of each view's variance that the domain shifts explain.

        The best-explained fold of classes is excluded, so that no single class determines it.
        """
        shifts = _estimate_domain_shifts(membership_residuals, self.features)
        widths = [view.shape[1] for view in self.residuals.views.values()]
        explained = []
        for rows, features, _ in self.folds:
            fold_residuals = membership_residuals[rows]
            gram = fold_residuals.T @ fold_residuals
            by_column = (shifts * (2 * fold_residuals.T @ features - gram @ shifts)).sum(0)
            explained.append(torch.stack([view.sum() for view in by_column.split(widths)]))
        by_fold = torch.stack(explained)
        return (by_fold.sum(0) - by_fold.amax(0)) / (
            len(membership_residuals) * max(1 - 1 / len(by_fold), 0.5)
        )

    def _predict_leave_one_out(self, targets: Tensor) -> Tensor:
        """Return the ridge regression's leave-one-out predictions of `targets`."""
        in_sample = self.features @ (self.solver @ targets)
        return (in_sample - self.leverage * targets) / (1 - self.leverage)

    def _predict_held_out_classes(self, targets: Tensor) -> Tensor:
        """Return out-of-fold ridge predictions of `targets`, with folds of whole classes."""
        predicted, products = torch.empty_like(targets), self.features.T @ targets
        for rows, held_out, inverse in self.folds:
            predicted[rows] = held_out @ (inverse @ (products - held_out.T @ targets[rows]))
        return predicted


def _estimate_domain_shifts(membership_residuals: Tensor, outputs: Tensor) -> Tensor:
    """Return the [domain, column] least-squares estimate of each domain's shift in `outputs`."""
    # Each row of `membership_residuals` sums to 0, so the Gram matrix is singular.
    inverse = torch.linalg.pinv(
        (membership_residuals.T @ membership_residuals).double(), rtol=1e-4, hermitian=True
    )
    return inverse.float() @ (membership_residuals.T @ outputs)


def _compute_covariance(centred: Tensor) -> Tensor:
    centred = centred.double()
    return centred.T @ centred / len(centred) + 1e-7 * torch.eye(centred.shape[1])
