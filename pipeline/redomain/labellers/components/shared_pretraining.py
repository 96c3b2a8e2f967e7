"""Lets stage-1 jobs that differ only in their rounds, as in Table 5, pretrain once."""

from collections.abc import Callable
from typing import Any

from torch import nn

from redomain.artifacts.hashing import compute_digest
from redomain.artifacts.source_tracing import compute_source_digest
from redomain.engine.checkpoint import Checkpoint
from redomain.labellers.division import Sources
from redomain.utils.filesystem import create_lock
from redomain.utils.progress import log_info


def pretrain_once(
    sources: Sources, network: nn.Module, options: Any, pretrain: Callable[[], object]
) -> None:
    """Call `pretrain`, which trains `network`, or load its result from another job.

    Args:
        options: A JSON-serialisable value that, with `sources`, determines that result.
    """
    if sources.shared_directory is None:
        pretrain()
        return
    settings = sources.settings.train
    key = compute_digest(
        sources.pixels().content_keys[sources.fitted].tolist(),
        sources.classes[sources.fitted].tolist(),
        int(sources.classes.max()),
        sources.seed,
        (settings.image_size, settings.precision, settings.freeze_backbone),
        options,
        compute_source_digest("redomain.labellers.components.candidate_search"),
    )
    # `redomain clean --all-unused` lists directories with such a name.
    directory = sources.shared_directory / f".pretraining-{key}.shared"
    with create_lock(directory / "lock"):
        stored = Checkpoint(directory, key, interval_seconds=0)
        if "network" in stored.sections:
            network.load_state_dict(stored.sections["network"])
            log_info(f"{sources.name}: reusing the pretraining in {directory}")
        else:
            pretrain()
            stored.save(network=network.state_dict())
