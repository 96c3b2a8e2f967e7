"""Environment inference for invariant learning (EIIL; Creager et al., 2021)."""

import numpy as np
import torch
from torch import Tensor

from redomain.kinds import PositiveFloat, PositiveInt
from redomain.labellers.components.exploration import Exploration, acquire_exploration_device
from redomain.labellers.division import Division, Sources
from redomain.nn.functional import compute_irm_gradients

TRAINS_BACKBONE = True
_OPTIMISER_STEPS = 1000


def divide(
    sources: Sources,
    *,
    backbone: str = "resnet18",
    weights: str = "pretrained",
    lr: PositiveFloat = 1e-3,
    epochs: PositiveInt = 5,
) -> Division:
    """Train an ERM reference model, and return the division that maximises its IRM penalty."""
    with acquire_exploration_device(sources, backbone) as device:
        reference = Exploration(sources, device, backbone, weights, weight=0)
        reference.train(None, epochs, lr, sources.seed)
        features = reference.extract_features()
        classifier = reference.explorer.classifier.cpu().requires_grad_(False)
    blocks = zip(features.split(4096), torch.tensor(sources.classes).split(4096), strict=True)
    gradients = torch.cat(
        [compute_irm_gradients(classifier(block), classes) for block, classes in blocks]
    )
    fitted_gradients = gradients[sources.fitted]
    torch.default_generator.manual_seed(sources.seed)
    fitted_domains = infer_domains(fitted_gradients, sources.count).numpy()

    # An unfitted image takes the domain of the fitted image with the next higher gradient.
    order = fitted_gradients.argsort().numpy()
    ranks = np.searchsorted(fitted_gradients.numpy()[order], gradients.numpy())
    domains = fitted_domains[order[ranks.clip(max=len(fitted_gradients) - 1)]]
    domains[sources.fitted] = fitted_domains
    return Division(domains, features=features.numpy()[sources.figure_sample])


def compute_irm_violation(assignments: Tensor, gradients: Tensor) -> Tensor:
    """Return the mean over groups k of (Σ_i q_ik·g_i / N)², for assignments q and gradients g."""
    return (gradients @ assignments / len(gradients)).square().mean()


def infer_domains(gradients: Tensor, domain_count: int) -> Tensor:
    """Maximise the IRM violation over soft assignments, and return each image's argmax."""
    gradients = gradients / gradients.abs().mean().clamp_min(1e-300)
    logits = (
        0.01 * torch.randn(len(gradients), domain_count, dtype=gradients.dtype)
    ).requires_grad_()
    # Most gradients are near 0. A tiny `eps` lets Adam still update those images' logits.
    optimizer = torch.optim.Adam([logits], lr=0.05, eps=1e-30)
    for _ in range(_OPTIMISER_STEPS):
        assignments = logits.softmax(1)
        loss = -compute_irm_violation(assignments, gradients)
        # Without a balance penalty, images split by gradient sign and other groups stay empty.
        if domain_count > 2:
            loss += (assignments.mean(0) - 1 / domain_count).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return logits.argmax(1)
