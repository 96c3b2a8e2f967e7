"""Empirical quantile risk minimisation (Eastwood et al., 2022), as in DomainBed."""

from statistics import NormalDist

import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.batching.batches import Batch
from redomain.config.distributions import LogUniform, Uniform
from redomain.engine.objective import Task, TrainingRun
from redomain.errors import RedomainError
from redomain.kinds import PositiveFloat, UnitInterval
from redomain.methods.common import AnnealedObjective
from redomain.nn import masked_ops

SEARCH_SPACE = {
    "quantile": Uniform(0.5, 0.99),
    "jump_at": LogUniform(0.063, 0.63),
    "lr_factor": LogUniform(0.002, 0.2),
}
_GRID_SIZE = 256
_REFINEMENT_COUNT = 3  # the grid then resolves 2⁻²⁴ of the interval, as fp32 does


class EQRM(AnnealedObjective, capturable=True):
    """Minimises the mean of the domains' risks until `jump_at`, and then their `quantile`.

    Args:
        lr_factor: Multiplies the learning rate from `jump_at` on.
    """

    def __init__(
        self,
        task: Task,
        *,
        quantile: UnitInterval = 0.75,
        jump_at: UnitInterval = 0.5,
        lr_factor: PositiveFloat = 0.02,
    ) -> None:
        if not 0 < quantile < 1:
            raise RedomainError(
                f"Setting stage2.eqrm.quantile is {quantile:g}, but must lie strictly between "
                "0 and 1, such as 0.75."
            )
        super().__init__(task, 1.0, jump_at)
        self.quantile, self.lr_factor = quantile, lr_factor

    def compute_lr_factor(self, run: TrainingRun) -> float:
        return super().compute_lr_factor(run) * (self.lr_factor if self.is_warmed_up else 1)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        domains = masked_ops.build_membership_mask(batch.domains, self.task.domain_count)
        sample_losses = F.cross_entropy(self(batch.images), batch.classes, reduction="none")
        risks, is_present = masked_ops.compute_masked_means(domains, sample_losses), domains.any(1)
        if self.is_warmed_up:
            return {"classification": estimate_quantile(risks, is_present, self.quantile)}
        return {"classification": masked_ops.compute_masked_mean(is_present, risks)}


def estimate_quantile(risks: Tensor, is_present: Tensor, quantile: float) -> Tensor:
    """Return the `quantile` of a Gaussian kernel density estimate of `risks[is_present]`.

    The authors differentiate through a bisection. So the gradient is that of the two bounds of
    the search, interpolated at the solution, and reaches other risks only through the bandwidth.
    """
    risks, count = risks.double(), is_present.sum()
    deviations = risks - masked_ops.compute_masked_mean(is_present, risks)
    variance = (deviations * is_present).square().sum() / (count - 1).clamp_min(1)
    bandwidth = 1.06 * variance.clamp_min(1e-24).sqrt() * count.double() ** -0.2
    offset = bandwidth * NormalDist().inv_cdf(quantile)
    low = risks.masked_fill(~is_present, torch.inf).amin() + offset
    high = risks.masked_fill(~is_present, -torch.inf).amax() + offset
    with torch.no_grad():
        grid = torch.arange(1, _GRID_SIZE, dtype=torch.float64, device=risks.device)
        fraction = torch.zeros_like(low)
        for level in range(1, _REFINEMENT_COUNT + 1):
            spacing = _GRID_SIZE**-level
            points = low + (fraction + spacing * grid) * (high - low)
            kernel_cdfs = torch.special.ndtr((points[:, None] - risks) / bandwidth)
            cdf = (kernel_cdfs * is_present).sum(1) / count
            fraction += spacing * (cdf <= quantile).sum()
    return low.lerp(high, fraction).float()
