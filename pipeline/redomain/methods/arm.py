"""Adaptive risk minimisation (Zhang et al., 2021)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.batching.batches import Batch
from redomain.engine.objective import Objective, Task
from redomain.kinds import PositiveInt
from redomain.nn import masked_ops

NEEDS_IMAGES = True


class ARM(Objective, capturable=True):
    """Appends a context channel, averaged over the images of a domain, to each input."""

    predicts_from_batch = True

    def __init__(self, task: Task, *, images_per_domain: PositiveInt = 8) -> None:
        super().__init__(task)
        self.images_per_domain = self.support_size = images_per_domain
        self.context = nn.Sequential()
        for in_channels in (3, 64):
            self.context.extend(
                [nn.Conv2d(in_channels, 64, 5, padding=2), nn.BatchNorm2d(64), nn.ReLU()]
            )
        self.context.append(nn.Conv2d(64, 1, 5, padding=2)).to(memory_format=torch.channels_last)
        # The context is a fourth channel, whose kernels are initialised from the red channel's.
        first_conv = next(
            module for module in self.backbone.modules() if isinstance(module, nn.Conv2d)
        )
        first_conv.weight = nn.Parameter(
            torch.cat([first_conv.weight, first_conv.weight[:, :1]], 1).detach()
        )
        first_conv.in_channels = 4

    def forward(self, images: Tensor) -> Tensor:
        """Return logits, treating each block of `support_size` images as one domain."""
        return self._compute_logits(
            images, torch.arange(len(images), device=images.device) // self.support_size
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        logits = self._compute_logits(batch.images, batch.domains)
        return {"classification": F.cross_entropy(logits, batch.classes)}

    def _compute_logits(self, images: Tensor, groups: Tensor) -> Tensor:
        contexts = self.backbone.run(self.context, self.backbone.normalise(images))
        group_contexts = masked_ops.compute_masked_means(
            masked_ops.build_equality_mask(groups), contexts.flatten(1)
        ).view(contexts.shape)
        return self.classifier(self.backbone(images, group_contexts))
