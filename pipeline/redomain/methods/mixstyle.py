"""MixStyle (Zhou et al., 2021), with random pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.batching.transfer import upload
from redomain.config.distributions import Choice
from redomain.engine.objective import Objective, Task
from redomain.kinds import NonNegativeInt, PositiveFloat, UnitInterval
from redomain.nn.stages import compute_channel_moments

COMPARES_DOMAINS = False
NEEDS_IMAGES = True
SEARCH_SPACE = {"alpha": Choice(0.1, 0.2, 0.3)}


class MixStyle(Objective):
    """Mixes each image's channel means and deviations with those of another image.

    Args:
        stages: The indices of the backbone's stages after which to mix.
        probability: The probability of mixing, drawn for each stage in each step.
        alpha: The mixing ratio is drawn from Beta(alpha, alpha).
    """

    def __init__(
        self,
        task: Task,
        *,
        stages: tuple[NonNegativeInt, ...] = (1, 2),
        probability: UnitInterval = 0.5,
        alpha: PositiveFloat = 0.1,
    ) -> None:
        super().__init__(task)
        self.backbone.check_stage_indices("stage2.mixstyle.stages", stages)
        self.stages, self.probability, self.alpha = stages, probability, alpha

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        with self.backbone.hook_stages(self._mix_styles):
            return {"classification": F.cross_entropy(self(batch.images), batch.classes)}

    def _mix_styles(self, index: int, stage: Tensor) -> Tensor | None:
        if index not in self.stages or torch.rand(()) >= self.probability:
            return None
        mean, deviation = compute_channel_moments(stage, epsilon=1e-6)
        shape = (len(stage), *[1] * (stage.dim() - 1))
        cpu_ratios = torch.distributions.Beta(self.alpha, self.alpha).sample(shape)
        ratios = upload(cpu_ratios.numpy(), stage.device)
        partners = torch.randperm(len(stage), device=stage.device)
        # γ_mix·(x − μ)/σ + β_mix, as one multiply-add over the stage.
        scale = deviation[partners].lerp(deviation, ratios) / deviation
        return torch.addcmul(mean[partners].lerp(mean, ratios) - scale * mean, stage, scale)
