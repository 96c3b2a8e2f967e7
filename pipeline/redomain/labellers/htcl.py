"""HTCL's stage 1 (Tong et al., 2023, Algorithm 1)."""

import math
from functools import partial

from redomain.kinds import NonNegativeInt, PositiveFloat, PositiveInt, Weight
from redomain.labellers.components.candidate_search import SearchSchedule, search_candidates
from redomain.labellers.components.generator import propose_division
from redomain.labellers.division import Division, Sources

TRAINS_BACKBONE = True
STARTS_FROM = "style"  # used when the given domains cannot be the first candidate


def divide(
    sources: Sources,
    *,
    backbone: str = "resnet18",
    weights: str = "pretrained",
    lr: PositiveFloat = 1e-3,
    pretrain_epochs: NonNegativeInt = 40,
    rounds: PositiveInt = 5,  # T1
    round_epochs: PositiveInt = 5,
    heterogeneity_weight: Weight = 0.01,  # λ1
    generator_steps: PositiveInt = 20,
    class_subsets: bool = True,
) -> Division:
    """Return the most heterogeneous (lowest H) of `rounds` candidate divisions."""
    schedule = SearchSchedule(
        backbone,
        weights,
        lr,
        pretrain_epochs,
        rounds,
        round_epochs,
        heterogeneity_weight,
        class_subsets,
    )
    candidates = search_candidates(
        sources, schedule, partial(propose_division, steps=generator_steps)
    )
    best = min(candidates, key=lambda candidate: math.inf if candidate.H is None else candidate.H)
    return Division(best.domains, candidates, features=best.features)
