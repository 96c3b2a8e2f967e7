"""Describes a training in its model's header."""

import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

import pandas as pd
import torch

from redomain import __version__
from redomain.artifacts import job_keys
from redomain.artifacts.hashing import compute_digest
from redomain.artifacts.header_types import ModelHeader, RunFields
from redomain.config.settings import Settings
from redomain.data.dataset import Dataset, compute_fingerprint
from redomain.engine import model_io
from redomain.engine.checkpoint import Checkpoint
from redomain.steps.training_inputs import TrainingInputs


def describe_training(
    sources: pd.DataFrame, method: str, target: str | None, seed: int, settings: Settings
) -> RunFields:
    """Return the part of a model's provenance that does not depend on its split or labels."""
    return {
        "method": method,
        "options": settings.get_options("stage2", method),
        "train": asdict(settings.train) | {"weights": Path(settings.train.weights).name},
        "target": target,
        "seed": seed,
        "image_fingerprint": model_io.compute_image_fingerprint(sources["sha256"]),
        "class_fingerprint": compute_fingerprint(sources[["class_name", "domain", "sha256"]]),
    }


def describe_provenance(inputs: TrainingInputs, method: str, settings: Settings) -> RunFields:
    """Return the header fields in which an existing model must agree, to be replaced unasked."""
    target, seed = inputs.split_header["target"], inputs.split_header["seed"]
    return {
        **describe_training(inputs.rows, method, target, seed, settings),
        "labeller": inputs.labels_header["labeller"],
        "data_fingerprint": compute_fingerprint(inputs.rows),
        "domain_fingerprint": compute_digest(inputs.training_domains.tolist()),
    }


def build_model_header(
    provenance: RunFields, inputs: TrainingInputs, dataset: Dataset
) -> ModelHeader:
    """Return the fields that are known before training, including the job key `identity`."""
    split_header, shortcut = inputs.split_header, inputs.labels_header.get("shortcut")
    data_identity = (
        provenance["data_fingerprint"],
        dataset.decoder_digest,
        provenance["target"],
        inputs.training_domains.tolist(),
        inputs.groups.tolist(),
        inputs.has_shortcut,
    )
    training_key = job_keys.compute_model_key(
        data_identity, provenance["method"], provenance["seed"], dataset.settings, fetch=True
    )
    return {
        **provenance,
        "identity": compute_digest(
            training_key, provenance["labeller"], inputs.changed_domain_percent, shortcut
        ),
        "training_key": training_key,
        "split": {"rule": split_header["rule"], "val_share": split_header["val_share"]},
        "split_settings": split_header.get("settings"),
        "classes": inputs.class_names,
        "domains": inputs.domain_count,
        "labeller_settings": inputs.labels_header.get("settings"),
        "changed_domain_percent": inputs.changed_domain_percent,
        "shortcut": shortcut,
        "skipped": split_header["skipped"],
    }


def describe_machines(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> RunFields:
    """Describe this machine and earlier ones, since a cluster may resume a run anywhere."""
    threads = torch.get_num_threads()
    processor = f"{platform.machine()} CPU, {threads} thread{'s' * (threads > 1)}"
    current = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else processor,
        "dtype": str(dtype).removeprefix("torch."),
    }
    machines = checkpoint.sections.setdefault("machines", [])
    machines.append(current)
    joined = {key: " and ".join(sorted({machine[key] for machine in machines})) for key in current}
    return {
        "device": joined["device"],
        "dtype": joined["dtype"],
        "versions": {"redomain": __version__, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "timm", "numpy", "pillow", "scikit-learn")},
    }
