"""Inter-domain mixup (Yan et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform
from redomain.engine.objective import Objective, Task
from redomain.kinds import PositiveFloat
from redomain.methods.common import draw_domain_pairs

SEARCH_SPACE = {"alpha": LogUniform(0.1, 10)}


class Mixup(Objective):
    """Trains on convex combinations of images and labels from pairs of domains."""

    def __init__(self, task: Task, *, alpha: PositiveFloat = 0.2) -> None:
        super().__init__(task)
        self.alpha = alpha

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        mixed_images, ratios, first_classes, second_classes = [], [], [], []
        for first_span, second_span in draw_domain_pairs(batch):
            ratio = torch.distributions.Beta(self.alpha, self.alpha).sample().item()
            size = min(first_span.stop - first_span.start, second_span.stop - second_span.start)
            offsets = torch.arange(size, device=batch.images.device)
            # A single domain is paired with itself: roll so that no image is mixed with itself.
            first_indices = first_span.start + offsets
            second_indices = second_span.start + offsets.roll(int(first_span == second_span))
            mixed_images.append(
                batch.images[second_indices].lerp(batch.images[first_indices], ratio)
            )
            ratios.append(batch.images.new_full((size,), ratio))
            first_classes.append(batch.classes[first_indices])
            second_classes.append(batch.classes[second_indices])
        self.domain_sizes = [len(images) for images in mixed_images]
        logits = self(torch.cat(mixed_images))
        first_losses, second_losses = (
            F.cross_entropy(logits, torch.cat(classes), reduction="none")
            for classes in (first_classes, second_classes)
        )
        return {"classification": second_losses.lerp(first_losses, torch.cat(ratios)).mean()}
