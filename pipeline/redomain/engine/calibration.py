"""Fits a trained model's softmax temperature, novelty reference and novelty threshold."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.artifacts.header_types import CalibrationHeader
from redomain.batching.batches import DeviceInputs
from redomain.engine.objective import Objective
from redomain.engine.validation import evaluation_mode, iterate_scoring_batches
from redomain.nn.adapter import Adapter
from redomain.nn.novelty import NoveltyScorer, fit_novelty_tensors
from redomain.utils.progress import track_batches

FALSE_ALARM_PERCENT = 5  # of the validation images that exceed the novelty threshold
_MAX_TEMPERATURE = 100.0  # the minimum is its reciprocal


def get_sample_sizes(class_count: int, is_frozen: bool) -> tuple[int, int]:
    """Return the maximum numbers of reference and of validation images.

    Each costs a forward pass, unless the backbone is frozen.
    """
    return min(max(512, 10 * class_count), 4096), 5000 if is_frozen else 512


def compute_logits_and_embeddings(network: Objective, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Run `network` once. A frozen backbone's embeddings are taken before its adapter."""
    recorded: list[Tensor] = []
    adapter = next((module for module in network.modules() if isinstance(module, Adapter)), None)
    with (adapter or network.backbone).register_forward_hook(
        lambda _, arguments, output: recorded.append(arguments[0] if adapter else output)
    ):
        logits = network(inputs)
        # A custom `forward` may bypass the backbone's, or pass it several views of each image.
        if not recorded or recorded[0].shape[0] != inputs.shape[0]:
            recorded.clear()
            network.backbone(inputs)
    return logits, recorded[0]


def calibrate_model(
    network: Objective,
    inputs: DeviceInputs,
    classes: np.ndarray,
    domains: np.ndarray,
    is_reference: np.ndarray,
) -> tuple[CalibrationHeader, dict[str, Tensor]]:
    """Return the header field and the novelty tensors of the trained `network`.

    Args:
        inputs: A sample of training and validation images. The arrays have one entry for each.
        domains: The given domains, by which the images are batched.
        is_reference: Whether an image is from the training set.
    """
    batches = list(iterate_scoring_batches(2 * domains + is_reference))
    logits = torch.empty(len(inputs), network.task.class_count)
    embeddings = torch.empty(len(inputs), network.backbone.width)
    with evaluation_mode(network):
        for batch in track_batches("Calibrating", batches):
            outputs = compute_logits_and_embeddings(network, inputs.load_plain(batch))
            logits[batch], embeddings[batch] = (output.float().cpu() for output in outputs)
    tensors = fit_novelty_tensors(embeddings[is_reference], torch.tensor(classes[is_reference]))
    is_validation = ~is_reference
    scores = NoveltyScorer(**tensors)(embeddings[is_validation])
    # Groups are not reweighted for a shortcut: its few minority images make T too noisy.
    header: CalibrationHeader = {
        "temperature": fit_temperature(logits[is_validation], torch.tensor(classes[is_validation])),
        "ood_threshold": compute_threshold(scores),
        "validation_images": len(scores),
    }
    return header, tensors


def fit_temperature(logits: Tensor, classes: Tensor) -> float:
    """Return the T that minimises the cross-entropy of `logits` / T (Guo et al., 2017).

    As in Platt (1999), the true class of n images has the target (n + 1) / (n + 2). Otherwise a
    validation set without errors would give T = 0.
    """
    from scipy.optimize import minimize_scalar  # deferred: a table's runs do not need it

    image_count, class_count = logits.shape
    smoothing = class_count / (class_count - 1) / (image_count + 2)  # the true class gets a share

    def compute_loss(log_temperature: float) -> float:
        scaled = logits.double() / math.exp(log_temperature)
        return float(F.cross_entropy(scaled, classes, label_smoothing=smoothing))

    bound = math.log(_MAX_TEMPERATURE)
    return math.exp(minimize_scalar(compute_loss, bounds=(-bound, bound)).x)


def compute_threshold(scores: Tensor) -> float:
    """Return the conformal quantile of `scores`, or their maximum if they are too few.

    A new image from the same distribution exceeds it with a probability of `FALSE_ALARM_PERCENT`.
    """
    rank = math.ceil((len(scores) + 1) * (100 - FALSE_ALARM_PERCENT) / 100)
    return float(scores.kthvalue(min(rank, len(scores))).values)
