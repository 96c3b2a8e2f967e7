"""CausIRL (Chevalley et al., 2022), with the MMD distance."""

from torch import Tensor

from redomain.config.distributions import LogUniform
from redomain.engine.objective import Task
from redomain.kinds import Weight
from redomain.methods.causirl_coral import CausIRLCoral
from redomain.methods.mmd import compute_mean_discrepancy

SEARCH_SPACE = {"weight": LogUniform(0.1, 10)}


class CausIRLMMD(CausIRLCoral, capturable=True):
    """Aligns two random mixtures of the domains under Gaussian kernels."""

    def __init__(self, task: Task, *, weight: Weight = 1.0) -> None:
        super().__init__(task, weight=weight)

    def compute_distance(self, features: Tensor, mixtures: Tensor) -> Tensor:
        return compute_mean_discrepancy(features, mixtures)
