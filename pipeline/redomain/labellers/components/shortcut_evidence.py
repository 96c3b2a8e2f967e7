"""Tests, on held-out images, whether a classifier uses a division's domains as a shortcut."""

import math
from functools import cached_property

import torch
from torch import Tensor

from redomain.artifacts.header_types import ShortcutFinding
from redomain.labellers.components.domain_mixture import count_cells
from redomain.nn.logistic_regression import compute_log_priors, fit_logistic_regression

_FOLD_COUNT = 5
_MAX_ITERATIONS = 25
_MIN_STRENGTH = 0.6  # of a class that follows the domains
_MAX_MINORITY_LIFT = 0.5  # p(class | domain) / p(class)
_MIN_Z_SCORE = 1.64  # one-sided p < 0.05
_MIN_GAIN = 4.0  # points of minority accuracy
_SUFFICIENT_ACCURACY_GAP = (
    30.0  # points; a minority this weak may be too small for a significant gain
)
_MIN_ERROR_RATIO = 2.0  # of the plain heads: minority, relative to majority
# With wrong labels instead of a shortcut, nothing is left to learn once the domain is discounted.
_MIN_RETAINED_MARGIN = 0.3  # accuracy above chance: corrected, relative to plain on the majority
_MIN_CORRECTED_FRACTION = 0.2  # of the errors on the minority
_MAX_NET_COST = 10.0  # points lost on the majority, minus those gained on the minority
_MIN_MINORITY_RATIO = 0.5  # of the corrected accuracies: minority, relative to majority


def compute_class_strengths(counts: Tensor) -> Tensor:
    """Return the total variation distance of each class's domains from the other classes'."""
    other_counts = counts.sum(1, keepdim=True) - counts
    distances = (counts / counts.sum(0) - other_counts / other_counts.sum(0)).abs().sum(0) / 2
    return distances.nan_to_num()


def mark_minority_groups(counts: Tensor) -> Tensor:
    """Mark the [domain, class] groups that contradict a class that follows the domains."""
    lifts = counts / counts.sum(1, keepdim=True) / (counts.sum(0) / counts.sum())
    is_strong = compute_class_strengths(counts) >= _MIN_STRENGTH
    is_typical_domain = ((lifts > 1) & is_strong).any(1, keepdim=True)
    return (lifts < _MAX_MINORITY_LIFT) & (is_strong | is_typical_domain)


class ShortcutEvidence:
    """Cross-validates linear heads on the frozen `embeddings` of images with `classes`."""

    def __init__(self, embeddings: Tensor, classes: Tensor, seed: int) -> None:
        self.embeddings, self.classes = embeddings, classes
        shuffled = torch.randperm(len(classes), generator=torch.Generator().manual_seed(seed))
        by_class = shuffled[classes[shuffled].argsort(stable=True)]
        self.folds = by_class.argsort() % _FOLD_COUNT

    @cached_property
    def is_correct(self) -> Tensor:
        """Whether a class-balanced head classifies each image correctly when it is held out."""
        return self._cross_validate(torch.zeros_like(self.classes))

    def count_excess_errors(self, domains: Tensor) -> float:
        """Return how many more errors the minority groups have than the others' rate predicts."""
        is_minority = self.mark_minority(domains)
        if not is_minority.any():
            return 0.0
        is_wrong = (~self.is_correct).float()
        return float(
            is_wrong[is_minority].sum() - is_minority.sum() * is_wrong[~is_minority].mean()
        )

    def evaluate(self, domains: Tensor) -> ShortcutFinding:
        """Compare plain heads with heads that are adjusted for `domains`.

        There is a shortcut if the plain heads fail mostly on the minority, adjusting corrects
        significantly more of its images than it breaks (McNemar's test), and the adjusted heads
        still classify both kinds of image well.
        """
        is_minority = self.mark_minority(domains)
        before, after = self.is_correct, self._cross_validate(domains)
        corrected_count = int((is_minority & after & ~before).sum())
        regressed_count = int((is_minority & before & ~after).sum())
        z_score = (corrected_count - regressed_count) / math.sqrt(
            corrected_count + regressed_count or 1
        )
        minority, majority = (
            [round(100 * float(outcome[mask].float().mean()), 1) for outcome in (before, after)]
            for mask in (is_minority, ~is_minority)
        )
        chance = 100 / len(self.classes.unique())
        gain = minority[1] - minority[0]
        is_significant = z_score >= _MIN_Z_SCORE and gain >= _MIN_GAIN
        is_found = (
            (is_significant or majority[0] - minority[0] >= _SUFFICIENT_ACCURACY_GAP)
            and majority[0] - majority[1] - gain <= _MAX_NET_COST
            and gain >= _MIN_CORRECTED_FRACTION * (100 - minority[0])
            and 100 - minority[0] >= _MIN_ERROR_RATIO * (100 - majority[0])
            and (minority[1] + majority[1]) / 2 - chance
            >= _MIN_RETAINED_MARGIN * (majority[0] - chance)
            and minority[1] >= _MIN_MINORITY_RATIO * majority[1]
        )
        strengths = compute_class_strengths(count_cells(self.classes, domains))
        return {
            "found": is_found,
            "strength": round(float(strengths.max()), 2),
            "classes": {
                str(index): round(float(strengths[index]), 2)
                for index in strengths.argsort(descending=True, stable=True).tolist()
                if strengths[index] >= _MIN_STRENGTH
            },
            "minority_images": int(is_minority.sum()),
            "minority_accuracy": {"plain": minority[0], "corrected": minority[1]},
            "majority_accuracy": {"plain": majority[0], "corrected": majority[1]},
        }

    def mark_minority(self, domains: Tensor) -> Tensor:
        """Return whether each image is in a group that `mark_minority_groups` marks."""
        return mark_minority_groups(count_cells(self.classes, domains))[domains, self.classes]

    def _cross_validate(self, domains: Tensor) -> Tensor:
        log_priors = compute_log_priors(count_cells(self.classes, domains))
        is_correct = torch.zeros(len(self.classes), dtype=torch.bool)
        for fold in range(_FOLD_COUNT):
            held_out = self.folds == fold
            weight, bias = fit_logistic_regression(
                self.embeddings[~held_out],
                self.classes[~held_out],
                log_priors.shape[1],
                log_priors[domains[~held_out]],
                _MAX_ITERATIONS,
            )
            predictions = (self.embeddings[held_out] @ weight.T + bias).argmax(1)
            is_correct[held_out] = predictions == self.classes[held_out]
        return is_correct
