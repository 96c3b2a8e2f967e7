"""Functions that several objectives share, mostly for single-pass adversarial training."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def reverse_gradient(values: Tensor, scale: float | Tensor = 1.0) -> Tensor:
    """Return `values`, with their gradient multiplied by `-scale` (Ganin et al., 2016)."""
    return values.detach() - scale * (values - values.detach())


def call_with_frozen_weights(module: nn.Module, inputs: Tensor) -> Tensor:
    """Return `module(inputs)`, with gradients for `inputs` but not for the module's parameters."""
    weights = {name: weight.detach() for name, weight in module.named_parameters()}
    return torch.func.functional_call(module, weights, (inputs,))


def build_mlp(*widths: int) -> nn.Sequential:
    """Build linear layers of the given `widths`, input first, with a ReLU between each two."""
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def compute_mean_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the softmax of `logits`, averaged over the batch."""
    log_probabilities = logits.log_softmax(1)
    return -(log_probabilities.exp() * log_probabilities).sum(1).mean()


def compute_irm_gradients(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the derivative of each image's loss with respect to a logit scale of 1, as in IRM."""
    logits = logits.double()  # in fp32, a confident prediction leaves only rounding error
    return (logits.softmax(1) * logits).sum(1) - logits.gather(1, classes[:, None])[:, 0]
