"""Reads and writes model files: safetensors with a header that describes the architecture."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from redomain.artifacts import headers
from redomain.artifacts.hashing import compute_digest
from redomain.artifacts.header_types import ModelHeader
from redomain.config import registry
from redomain.engine import frozen_backbone
from redomain.engine.objective import Objective, Task
from redomain.nn.adapter import Adapter
from redomain.nn.backbones import Backbone
from redomain.nn.novelty import NoveltyScorer
from redomain.utils.filesystem import write_atomically

_SEEN_KEY = f"{headers.METADATA_KEY}.seen"
_HASH_PREFIX_LENGTH = 12
_NOVELTY_PREFIX = "novelty_scorer."
_SNAPSHOT_PREFIX = "snapshot_of_step."


def build_objective(
    header: ModelHeader,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    weights: Path | None = None,
    images: int = 0,
) -> Objective:
    """Build the untrained objective that `header` describes, on `device`.

    With a frozen backbone, it takes cached features instead of images.

    Args:
        dtype: The compute precision of the backbone.
        weights: The backbone's pretrained weights, or None for random initialisation.
        images: The number of training images.
    """
    train_settings = header["train"]
    backbone: Backbone
    if frozen := header.get("frozen_backbone"):
        backbone = cast(Backbone, Adapter(frozen["width"]))
    else:
        backbone = Backbone(
            train_settings["backbone"],
            train_settings["image_size"],
            weights,
            train_settings["freeze_batchnorm"],
            dtype,
        )
    task = Task(backbone, len(header["classes"]), header["domains"], images)
    objective_class = registry.find_plugin("method", header["method"]).load()
    objective: Objective = objective_class(task, **header["options"])
    return objective.to(device)


def save_model(
    path: Path,
    objective: Objective,
    header: ModelHeader,
    seen_hashes: Iterable[str],
    novelty_tensors: dict[str, torch.Tensor] | None = None,
    snapshots: dict[int, dict[str, torch.Tensor]] | None = None,
) -> None:
    """Atomically write the state of `objective` and `header` to `path`.

    Args:
        seen_hashes: The SHA-256 of each image used for training or model selection.
        novelty_tensors: The arguments of a `NoveltyScorer`, if `header` has `calibration`.
        snapshots: Earlier states of `objective`, by step.
    """
    metadata = {
        headers.METADATA_KEY: json.dumps(headers.add_format_fields("model", header)),
        _SEEN_KEY: " ".join(sorted(sha256[:_HASH_PREFIX_LENGTH] for sha256 in seen_hashes)),
    }
    tensors = objective.state_dict() | frozen_backbone.list_embedded_tensors(header)
    tensors |= {_NOVELTY_PREFIX + name: tensor for name, tensor in (novelty_tensors or {}).items()}
    for step, state in (snapshots or {}).items():
        tensors |= {f"{_SNAPSHOT_PREFIX}{step}.{name}": tensor for name, tensor in state.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(serialise_tensors(tensors, metadata))


def serialise_tensors(tensors: dict[str, torch.Tensor], metadata: dict[str, str]) -> bytes:
    """Encode `tensors` as safetensors. They are copied, because it rejects tied weights."""
    memory_format = torch.contiguous_format
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=memory_format)
        for name, tensor in tensors.items()
    }
    return save(copies, metadata)


def read_header(path: Path) -> ModelHeader:
    """Return the header of the model at `path`. Raise RedomainError for any other file."""
    return headers.parse_header(path, "model", _read_metadata(path).get(headers.METADATA_KEY))


def read_provenance(path: Path) -> ModelHeader:
    """Return the header, plus the `image_fingerprint` of the image hashes stored in the file."""
    hashes = _read_metadata(path).get(_SEEN_KEY, "").split()
    return read_header(path) | {"image_fingerprint": compute_image_fingerprint(hashes)}


def compute_image_fingerprint(hashes: Iterable[str]) -> str:
    """Return an order-independent digest of the images' SHA-256 `hashes`."""
    return compute_digest(sorted(sha256[:_HASH_PREFIX_LENGTH] for sha256 in hashes))


def count_seen_images(path: Path, hashes: Iterable[str]) -> int:
    """Count the `hashes` of images that the model at `path` was trained or selected on."""
    seen_prefixes = set(_read_metadata(path).get(_SEEN_KEY, "").split())
    return sum(sha256[:_HASH_PREFIX_LENGTH] in seen_prefixes for sha256 in hashes)


def load_model(
    path: Path, device: torch.device, takes_features: bool = False, snapshot_step: int | None = None
) -> Objective:
    """Load the model at `path` onto `device`, in fp32 and evaluation mode.

    Args:
        takes_features: Whether to leave out a frozen backbone, so that the input is its features.
        snapshot_step: The step of a snapshot to load, instead of the selected weights.
    """
    header = read_header(path)
    objective = build_objective(header, device)
    prefix = "" if snapshot_step is None else f"{_SNAPSHOT_PREFIX}{snapshot_step}."
    other_prefixes = (frozen_backbone.EMBEDDED_PREFIX, _NOVELTY_PREFIX, _SNAPSHOT_PREFIX)
    objective.load_state_dict(_read_tensors(path, prefix, other_prefixes))
    if isinstance(adapter := objective.backbone, Adapter) and not takes_features:
        state = _read_tensors(path, frozen_backbone.EMBEDDED_PREFIX)
        objective.backbone = frozen_backbone.build_adapted_backbone(path, header, adapter, state)
    return objective.to(device).eval()


def load_novelty_scorer(path: Path) -> NoveltyScorer | None:
    """Load the novelty scorer of the model at `path` onto the CPU. None if it has none."""
    tensors = _read_tensors(path, _NOVELTY_PREFIX)
    return NoveltyScorer(**tensors) if tensors else None


def _read_tensors(
    path: Path, prefix: str, excluded_prefixes: tuple[str, ...] = ()
) -> dict[str, torch.Tensor]:
    """Return the tensors whose names start with `prefix`, by the rest of their names."""
    with safe_open(path, "pt") as file:
        names = [
            name.removeprefix(prefix) for name in file.offset_keys() if name.startswith(prefix)
        ]
        return {
            name: file.get_tensor(prefix + name)
            for name in names
            if not name.startswith(excluded_prefixes)
        }


def _read_metadata(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except OSError, SafetensorError:
        raise headers.build_wrong_format_error(path, "model") from None
