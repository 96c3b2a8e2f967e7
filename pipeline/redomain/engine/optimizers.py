"""Builds the optimiser of an objective."""

from typing import Any

import torch

from redomain.config.settings import Train
from redomain.engine.objective import Objective


def build_optimizer(
    objective: Objective, settings: Train, device: torch.device, capturable: bool
) -> torch.optim.Optimizer:
    """Build the optimiser of `objective.parameter_groups()`.

    Each group's `lr` is a tensor, since a CUDA graph captures floats by value. The caller fills
    it with `initial_lr` times `Objective.compute_lr_factor`.
    """
    groups = objective.parameter_groups()
    for group in groups:
        group["initial_lr"] = group.get("lr", settings.lr) * group.pop("lr_factor", 1)
    if settings.head_lr_factor != 1:
        groups = _split_head_groups(groups, objective, settings.head_lr_factor)
    for group in groups:
        group["lr"] = torch.zeros((), device=device)
    options: dict[str, Any] = {"weight_decay": settings.weight_decay, "fused": True}
    if settings.optimizer != "sgd":
        optimizer_class = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        return optimizer_class(groups, capturable=capturable, **options)
    optimizer = torch.optim.SGD(groups, momentum=settings.momentum, **options)
    # Fused SGD cannot initialise a parameter's momentum buffer after step 0.
    for weight in (parameter for group in groups for parameter in group["params"]):
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def _split_head_groups(
    groups: list[dict[str, Any]], objective: Objective, head_lr_factor: float
) -> list[dict[str, Any]]:
    """Move each group's parameters outside the backbone to a group with a scaled rate."""
    backbone_weights, split_groups = set(objective.backbone.parameters()), []
    for group in groups:
        weights = list(group["params"])
        for is_backbone, factor in ((True, 1.0), (False, head_lr_factor)):
            if part := [item for item in weights if (item in backbone_weights) == is_backbone]:
                split_groups.append(
                    group | {"params": part, "initial_lr": factor * group["initial_lr"]}
                )
    return split_groups
