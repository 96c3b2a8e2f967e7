"""Self-supervised contrastive regularisation (Kim et al., 2021), as in DomainBed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from redomain.batching.batches import Batch
from redomain.engine.objective import Objective, Task, weighted
from redomain.kinds import Weight

COMPARES_DOMAINS = False
_FEATURE_WEIGHT = 0.3  # relative to the distance between logits


class SelfReg(Objective, capturable=True):
    """Pulls an image's logits and features towards those of other images of its class."""

    def __init__(self, task: Task, *, weight: Weight = 1.0) -> None:
        super().__init__(task)
        self.weight, width = weight, task.backbone.width
        hidden_width = width if width >= 2048 else 2 * width
        layers: list[nn.Module] = []
        for sizes in [(width, hidden_width), (hidden_width, hidden_width), (hidden_width, width)]:
            layers += [nn.Linear(*sizes), nn.BatchNorm1d(sizes[1]), nn.ReLU()]
        self.projection = nn.Sequential(*layers[:-1])

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        features = self.backbone(batch.images)
        logits = self.classifier(features)
        classification = F.cross_entropy(logits, batch.classes)
        ratio = (torch.rand((), device=logits.device) * torch.pi / 2).sin().square()  # Beta(½, ½)
        first, second = (draw_class_permutation(batch.classes) for _ in range(2))

        def compute_distance(values: Tensor, targets: Tensor) -> Tensor:
            individual_loss = F.mse_loss(values, targets[first])
            mixed_loss = F.mse_loss(values, targets[second].lerp(targets[first], ratio))
            return mixed_loss.lerp(individual_loss, ratio)

        distance = compute_distance(logits, logits) + _FEATURE_WEIGHT * compute_distance(
            features, self.projection(features)
        )
        return {
            "classification": classification,
            **weighted(
                "dissimilarity", self.weight, classification.detach().clamp_max(1) * distance
            ),
        }


def draw_class_permutation(classes: Tensor) -> Tensor:
    """Return a random permutation of the batch that maps each image to one of the same class."""
    noise = torch.rand(len(classes), dtype=torch.float64, device=classes.device)
    return (classes + noise).argsort()[classes.argsort(stable=True).argsort()]
