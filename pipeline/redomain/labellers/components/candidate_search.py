"""The loop of HTCL's Algorithm 1: train on a division, score it, and propose the next."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor

from redomain.artifacts.pretrained_weights import compute_fingerprint
from redomain.labellers.components.exploration import Exploration, acquire_exploration_device
from redomain.labellers.components.heterogeneity import compute_sampled_heterogeneity
from redomain.labellers.components.shared_pretraining import pretrain_once
from redomain.labellers.division import Candidate, Sources, merge_small_domains
from redomain.utils.progress import Progress, log_info

# Maps the features of every source image to its domain.
ProposeDivision = Callable[[Tensor, Sources], np.ndarray]
_SEED_STRIDE = 1000  # between the phase seeds of consecutive job seeds


@dataclass(frozen=True)
class SearchSchedule:
    """The `stage1.htcl` options that the search reads."""

    backbone: str
    weights: str
    lr: float
    pretrain_epochs: int
    rounds: int
    round_epochs: int
    heterogeneity_weight: float
    class_subsets: bool


class _SearchState(TypedDict):
    """The search's checkpoint section.

    Holds only tensors and built-in types, since checkpoints are loaded with `weights_only=True`.
    """

    phase: int  # the next phase to run
    divisions: list[Tensor]  # per round, the domain of every source image
    H: list[float | None]  # per completed round
    sample_features: list[Tensor]  # per completed round, the `Sources.figure_sample` rows
    network: dict[str, Tensor]  # the explorer's state_dict; empty until pretraining completes


def search_candidates(
    sources: Sources, schedule: SearchSchedule, propose: ProposeDivision
) -> list[Candidate]:
    """Return one candidate per round, resuming from the checkpoint if there is one.

    The first candidate is `sources.find_first_candidate()`: the given domains, or the initial
    labeller's. `propose` generates each later one from the previous round's features.
    """
    origin, initial_domains = sources.find_first_candidate()
    sources = replace(sources, domains=sources.domains or max(2, len(set(initial_domains))))
    fitted, rounds = sources.fitted, schedule.rounds

    with acquire_exploration_device(sources, schedule.backbone) as device:
        exploration = Exploration(
            sources, device, schedule.backbone, schedule.weights, schedule.heterogeneity_weight
        )
        epochs = [schedule.pretrain_epochs] + [schedule.round_epochs] * rounds
        image_counts = [
            exploration.count_images(epoch_count, exploring=phase > 0)
            for phase, epoch_count in enumerate(epochs)
        ]
        progress = Progress(sources.name, sum(image_counts), "images")
        initial_state = _SearchState(
            phase=0, divisions=[torch.tensor(initial_domains)], H=[], sample_features=[], network={}
        )
        state: _SearchState = exploration.checkpoint.sections.setdefault("rounds", initial_state)
        if state["phase"]:
            exploration.explorer.load_state_dict(state["network"])
            log_info(f"{sources.name}: resuming at round {state['phase']}")

        # Phase 0 is pretraining, and phase r is round r.
        for phase in range(state["phase"], rounds + 1):
            # Independent of `rounds`, so that a shorter search is a prefix of a longer one.
            seed = sources.seed * _SEED_STRIDE + phase
            progress_offset = sum(image_counts[:phase])
            train_phase = partial(
                exploration.train,
                epochs=epochs[phase],
                lr=schedule.lr,
                seed=seed,
                progress=progress,
                progress_offset=progress_offset,
            )
            if phase == 0:
                options = _describe_pretraining(schedule)
                pretrain_once(sources, exploration.explorer, options, partial(train_phase, None))
                # Left over if another job completed this one's interrupted pretraining.
                exploration.checkpoint.sections.pop("trainer", None)
            else:
                domains = state["divisions"][-1].numpy()[fitted]
                sampler = train_phase(domains, class_subsets=schedule.class_subsets)
                features = exploration.extract_features()
                heterogeneity = compute_sampled_heterogeneity(features[fitted], domains, sampler)
                summary = "no pairs" if heterogeneity is None else f"H = {heterogeneity:.2f}"
                log_info(f"{sources.name}: candidate {phase} of {rounds} has {summary}")
                state["H"].append(heterogeneity)
                state["sample_features"].append(features[sources.figure_sample])
                if phase < rounds:
                    torch.default_generator.manual_seed(seed)
                    proposal = propose(features, sources)
                    merged = merge_small_domains(
                        proposal, features.numpy(), fitted, sources.min_domain_size
                    )
                    state["divisions"].append(torch.tensor(merged).long())
            weights = exploration.explorer.state_dict()
            state["network"] = {name: value.clone() for name, value in weights.items()}
            state["phase"] = phase + 1
            exploration.checkpoint.save()

    results = zip(state["divisions"], state["H"], state["sample_features"], strict=True)
    return [
        Candidate(
            "generated" if index else origin,
            division.numpy(),
            heterogeneity,
            features=features.numpy(),
        )
        for index, (division, heterogeneity, features) in enumerate(results)
    ]


def _describe_pretraining(schedule: SearchSchedule) -> tuple[object, ...]:
    weights_fingerprint = compute_fingerprint(schedule.backbone, schedule.weights, True)
    return schedule.backbone, weights_fingerprint, schedule.lr, schedule.pretrain_epochs
