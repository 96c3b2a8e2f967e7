"""Deep feature reweighting (DFR; Kirichenko et al., 2023)."""

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.engine.objective import Task
from redomain.engine.validation import ValidationSet, evaluation_mode
from redomain.kinds import PositiveInt
from redomain.methods.erm import ERM
from redomain.utils.progress import log_warning

DISCOVERS_WITH = "shortcut"  # `style` subtracts the class means, and a shortcut with them
PROTOCOL_NOTE = "Its head is refitted on the validation images, so that accuracy is optimistic."
_PENALTIES = (1.0, 3.0, 10.0)  # L1 weights on the summed loss
_FISTA_ITERATION_COUNT = 200


class DFR(ERM, capturable=True):
    """Trains as ERM, then refits the head on group-balanced subsets of the validation images.

    Args:
        fit_count: The number of subsets, whose heads are averaged.
    """

    def __init__(self, task: Task, *, fit_count: PositiveInt = 20) -> None:
        super().__init__(task)
        self.fit_count = fit_count

    def refit(self, validation: ValidationSet, seed: int) -> None:
        """Replace the head with the mean of `fit_count` L1-regularised logistic regressions."""
        groups, class_count = validation.groups, self.task.class_count
        if groups is None or len(np.unique(validation.classes)) < class_count:
            log_warning(
                f"dfr: a class is missing from {len(validation.classes):,} validation images, so "
                "the head is not refitted on them. Add images, or raise split.val_share."
            )
            return
        rng, classes = np.random.default_rng(seed), torch.tensor(validation.classes)
        with evaluation_mode(self):
            batches = map(validation.images.load_plain, validation.images.iterate_batches())
            features = torch.cat([self.backbone(batch).cpu() for batch in batches])
            deviation, mean = torch.std_mean(features, 0, correction=0)
            deviation = deviation.where(deviation > 1e-6, torch.inf)  # ignores constant features
            features = (features - mean) / deviation
            head = _fit_mean_head(features, classes, groups, self.fit_count, rng)
            weight = head[:-1].T / deviation
            self.classifier.weight.copy_(weight)
            self.classifier.bias.copy_(head[-1] - weight @ mean)


def _fit_mean_head(
    features: Tensor, classes: Tensor, groups: np.ndarray, fit_count: int, rng: np.random.Generator
) -> Tensor:
    """Return the mean [feature + bias, class] head of `fit_count` group-balanced subsets.

    The penalty is the one whose head, fitted on half of each group, has the highest worst-group
    accuracy on the other half.
    """
    class_count, shuffled = int(classes.max()) + 1, rng.permutation(len(groups))
    is_first_half = pd.Series(groups[shuffled]).groupby(groups[shuffled]).cumcount() % 2 == 0
    first_half, second_half = shuffled[is_first_half], shuffled[~is_first_half]

    def fit_heads(indices: np.ndarray, penalty: float, count: int) -> Tensor:
        subsets = np.stack([undersample_groups(indices, groups, rng) for _ in range(count)])
        return fit_sparse_heads(features[subsets], classes[subsets], class_count, penalty)

    def score_penalty(penalty: float) -> float:
        (head,) = fit_heads(first_half, penalty, 1)
        predictions = (features[second_half] @ head[:-1] + head[-1]).argmax(1)
        is_correct = pd.Series((predictions == classes[second_half]).numpy())
        return is_correct.groupby(groups[second_half]).mean().min()

    return fit_heads(shuffled, max(_PENALTIES, key=score_penalty), fit_count).mean(0)


def undersample_groups(
    indices: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Sample from `indices` as many images of each group as the smallest group has."""
    shuffled = pd.Series(rng.permutation(indices))
    by_group = shuffled.groupby(groups[shuffled])
    return by_group.head(by_group.size().min()).to_numpy()


def fit_sparse_heads(features: Tensor, classes: Tensor, class_count: int, penalty: float) -> Tensor:
    """Minimise the summed cross-entropy plus `penalty` times the weights' L1 norm, with FISTA.

    `features` is [subset, image, feature]. Returns [subset, feature + bias, class].
    """
    inputs, targets = F.pad(features, (0, 1), value=1), F.one_hot(classes, class_count)
    step_size = 2 / torch.linalg.matrix_norm(inputs, 2, keepdim=True).square()  # 1 / Lipschitz
    thresholds = step_size * F.pad(torch.full((features.shape[2], 1), penalty), (0, 0, 0, 1))
    heads = extrapolated = inputs.new_zeros(len(inputs), inputs.shape[2], class_count)
    for iteration in range(_FISTA_ITERATION_COUNT):
        errors = (inputs @ extrapolated).softmax(2) - targets
        gradient_step = extrapolated - step_size * inputs.mT @ errors
        previous, heads = heads, gradient_step - gradient_step.clamp(-thresholds, thresholds)
        extrapolated = heads + iteration / (iteration + 3) * (heads - previous)
    return heads
