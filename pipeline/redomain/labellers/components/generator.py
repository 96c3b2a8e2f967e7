"""HTCL's pattern generation module (§5.1.2): proposes a new division of frozen features."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.labellers.components.class_residuals import compute_class_means
from redomain.labellers.division import Sources

_HIDDEN_WIDTHS = (256, 256, 256)


def propose_division(features: Tensor, sources: Sources, steps: int) -> np.ndarray:
    """Train a new MLP on the fitted images, and return its predicted domain for every image."""
    classes, fitted = torch.tensor(sources.classes), torch.tensor(sources.fitted)
    # Not `build_mlp`: applying Xavier initialisation afterwards would reorder the random draws.
    layers: list[nn.Module] = []
    for in_features, out_features in pairwise((features.shape[1], *_HIDDEN_WIDTHS, sources.count)):
        linear = nn.Linear(in_features, out_features)
        nn.init.xavier_uniform_(linear.weight)
        layers += [linear, nn.ReLU()]
    mlp = nn.Sequential(*layers[:-1])
    optimizer = torch.optim.Adam(mlp.parameters(), lr=1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        compute_division_loss(mlp(features[fitted]), classes[fitted]).backward()
        optimizer.step()
    with torch.no_grad():
        return mlp(features).argmax(1).numpy()


def compute_division_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """Return Eq. 10 as in the authors' code: per class, with the entropies maximised."""
    present, class_indices = classes.unique(return_inverse=True)
    average_by_class = partial(compute_class_means, classes=class_indices, class_count=len(present))

    domain_count = logits.shape[1]
    probabilities = logits.softmax(1)
    mean_probabilities = average_by_class(probabilities)
    mean_entropy = -(mean_probabilities * mean_probabilities.clamp_min(1e-30).log()).sum()
    sample_entropy = -average_by_class(probabilities * logits.log_softmax(1)).sum()
    assignments = F.one_hot(logits.argmax(1), domain_count).float()
    smallest_domain = average_by_class(assignments).argmin(1, keepdim=True)
    soft_imbalance = (1 / domain_count - mean_probabilities.amin(1)).sum()
    hard_imbalance = F.relu(1 / domain_count - mean_probabilities.gather(1, smallest_domain)).sum()
    return soft_imbalance + hard_imbalance - mean_entropy - sample_entropy
