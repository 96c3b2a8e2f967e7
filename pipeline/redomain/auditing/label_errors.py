"""Ranks labels by how improbable they are, given the labels of all other images."""

from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.artifacts.header_types import JsonObject
from redomain.auditing.inputs import AuditInputs, sample_indices

_LANDMARK_COUNT = 2048  # with at most this many images, the kernel is exact
_KERNEL_SCALE = 2.0
_RIDGE_PENALTY = 0.3
_BLOCK_SIZE = 4096
_MAX_CALIBRATION_IMAGES = 5000
_NOISE_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3)
_MIN_CLASS_SIZE = 5  # a smaller class has too few other images to judge a label by


def find_label_suspects(inputs: AuditInputs) -> list[JsonObject]:
    """Return the images whose predicted class is not their label, most probably wrong first."""
    if len(inputs.class_names) < 2:
        return []
    classes = torch.tensor(inputs.classes)
    scores = predict_leave_one_out(inputs.embeddings, classes)
    log_odds, predictions = compute_error_log_odds(scores, classes), scores.argmax(1)
    is_eligible = classes.bincount()[classes] >= _MIN_CLASS_SIZE
    order = log_odds.argsort(descending=True, stable=True)
    return [
        {
            "path": inputs.paths[index],
            "class_name": inputs.class_names[classes[index]],
            "suggested_class": inputs.class_names[predictions[index]],
            "probability": round(float(log_odds[index].sigmoid()), 4),
            "is_likely": bool(log_odds[index] > 0 and is_eligible[index]),
        }
        for index in order[(predictions != classes)[order]].tolist()
    ]


def predict_leave_one_out(embeddings: Tensor, classes: Tensor) -> Tensor:
    """Return kernel ridge regression's [image, class] scores, each without the image's own label.

    The Gaussian kernel has Nyström's approximation (Williams and Seeger, 2001).
    """
    landmarks = embeddings[sample_indices(np.ones(len(embeddings), bool), _LANDMARK_COUNT)]
    identity, class_count = torch.eye(len(landmarks)), int(classes.max()) + 1

    def compute_kernel(points: Tensor) -> Tensor:
        return (points @ landmarks.T).sub_(1).mul_(_KERNEL_SCALE).exp_().double()

    # The normal equations have the square of the kernel's condition number, hence float64.
    blocks = list(zip(embeddings.split(_BLOCK_SIZE), classes.split(_BLOCK_SIZE), strict=True))
    gram = _RIDGE_PENALTY * (compute_kernel(landmarks) + 1e-3 * identity)
    class_sums = gram.new_zeros(class_count, len(landmarks))
    for points, labels in blocks:
        kernel = compute_kernel(points)
        gram.addmm_(kernel.T, kernel)
        class_sums.index_add_(0, labels, kernel)
    factor = torch.linalg.cholesky(gram)
    weights, scores = torch.cholesky_solve(class_sums.T, factor), []
    for points, labels in blocks:
        kernel = compute_kernel(points)
        whitened = torch.linalg.solve_triangular(factor, kernel.T, upper=False)
        leverage = whitened.square().sum(0)[:, None]
        self_contribution = leverage * F.one_hot(labels, class_count)
        scores.append(((kernel @ weights - self_contribution) / (1 - leverage)).float())
    return torch.cat(scores)


def compute_error_log_odds(scores: Tensor, classes: Tensor) -> Tensor:
    """Return the posterior log odds that each label is wrong.

    The true class follows softmax(scale × `scores`), and a label is replaced by a random other one
    at some noise rate. The scale and the rate are those of maximum likelihood on a grid.
    """

    def compute_log_joints(log_probabilities: Tensor, noise_rate: float) -> Tensor:
        """Return log p(label, it is right) and log p(label, it is wrong), as two rows."""
        wrong = (-log_probabilities.expm1() * noise_rate / (scores.shape[1] - 1)).log()
        return torch.stack([log_probabilities + np.log1p(-noise_rate), wrong])

    sample = sample_indices(np.ones(len(scores), bool), _MAX_CALIBRATION_IMAGES)
    by_scale = {
        scale: -F.cross_entropy(scale * scores[sample], classes[sample], reduction="none")
        for scale in np.geomspace(1, 64, 19).tolist()
    }
    scale, noise_rate = max(
        product(by_scale, _NOISE_RATES),
        key=lambda pair: float(compute_log_joints(by_scale[pair[0]], pair[1]).logsumexp(0).sum()),
    )
    log_probabilities = -F.cross_entropy(scale * scores, classes, reduction="none")
    right, wrong = compute_log_joints(log_probabilities, noise_rate)
    return wrong - right
