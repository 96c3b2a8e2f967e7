"""Mutual-information regularisation with an oracle (Cha et al., 2022)."""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.batching.batches import Batch
from redomain.config.distributions import Choice
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import Weight

COMPARES_DOMAINS = False
NEEDS_IMAGES = True
SEARCH_SPACE = {"weight": Choice(0.001, 0.01, 0.1, 1.0)}
_INITIAL_VARIANCE = 0.1
_MIN_VARIANCE = 1e-5
_VARIANCE_LR_FACTOR = 10


class MIRO(Objective, capturable=True):
    """Keeps each stage's output near that of the pretrained network, with learned variances.

    For each stage, with outputs f and f₀ and a variance v per channel, it adds `weight` times
    mean((f − f₀)² / v + log v) / 2.
    """

    def __init__(self, task: Task, *, weight: Weight = 0.1) -> None:
        super().__init__(task)
        self.weight = weight
        reference = copy.deepcopy(self.backbone).requires_grad_(False).eval()
        # The tuple prevents registration as a submodule, which would train, average and save it.
        self._reference = (reference,)
        image = reference.mean.new_zeros(1, 3, reference.image_size, reference.image_size)
        initial_value = math.log(math.expm1(_INITIAL_VARIANCE - _MIN_VARIANCE))  # inverse softplus
        self.raw_variances = nn.ParameterList(
            torch.full((stage.shape[1],), initial_value)
            for stage in reference.compute_stages(image)[1]
        )

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [
            {"params": [*self.backbone.parameters(), *self.classifier.parameters()]},
            {"params": list(self.raw_variances), "lr_factor": _VARIANCE_LR_FACTOR},
        ]

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        (reference,) = self._reference
        if reference.mean.device != batch.images.device:
            reference.to(batch.images.device)
        reference_stages = reference.compute_stages(batch.images)[1]
        features, stages = self.backbone.compute_stages(batch.images)
        stage_losses = []
        for stage, target, raw_variance in zip(
            stages, reference_stages, self.raw_variances, strict=True
        ):
            variance = F.softplus(raw_variance) + _MIN_VARIANCE
            # Reducing to channels first saves passes over the stage.
            squared_errors = (stage - target).square().mean((0, *range(2, stage.dim())))
            stage_losses.append((squared_errors / variance + variance.log()).mean() / 2)
        return {
            "classification": F.cross_entropy(self.classifier(features), batch.classes),
            **weighted("information", self.weight, torch.stack(stage_losses).sum()),
        }
