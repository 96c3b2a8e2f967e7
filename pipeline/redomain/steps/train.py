"""Stage 2: trains one method on one split and one set of domain labels."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from redomain.artifacts import job_keys, pretrained_weights
from redomain.artifacts.header_types import CalibrationHeader, ModelHeader
from redomain.artifacts.overwrite import check_output_path, check_replaceable
from redomain.batching.batches import (
    DeviceFeatures,
    DeviceImages,
    DeviceInputs,
    build_training_set,
    compute_batch_size,
)
from redomain.batching.sampling import sample_balanced
from redomain.config import registry
from redomain.config.settings import Overrides, Settings, Train
from redomain.data.dataset import Dataset
from redomain.engine import devices, model_io
from redomain.engine.calibration import calibrate_model, get_sample_sizes
from redomain.engine.checkpoint import Checkpoint
from redomain.engine.feature_cache import FeatureCache
from redomain.engine.frozen_backbone import describe_backbone
from redomain.engine.gpu_memory import Workload
from redomain.engine.model_copies import copy_model, find_equivalent_model
from redomain.engine.objective import Objective
from redomain.engine.trainer import Trainer
from redomain.engine.validation import SupportsRefit, ValidationSet, cross_validate_refit
from redomain.errors import RedomainError
from redomain.nn.adapter import Adapter
from redomain.steps.training_header import (
    build_model_header,
    describe_machines,
    describe_provenance,
)
from redomain.steps.training_inputs import TrainingInputs, load_training_inputs
from redomain.utils.filesystem import PathLike, open_scratch_directory
from redomain.utils.progress import format_duration, log_info, log_warning

type LoadInputs = Callable[[np.ndarray], DeviceInputs]  # takes indices of source images


def train(
    data: PathLike,
    out: PathLike,
    split: PathLike,
    labels: PathLike | None = None,
    method: str = "erm",
    settings: Overrides | None = None,
    scratch: PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the selected model to `out`. Without `labels` it trains on the given domains.

    The split's seed also seeds the training. An interrupted call resumes when it is repeated.

    Raises:
        RedomainError: An input does not match the others, `out` holds another model and
            `overwrite` is false, or the training diverges.
    """
    out, dataset, method = Path(out), Dataset(data, settings), method.lower()
    job_keys.check_method_inputs(method, dataset.settings)
    if dataset.settings.search.trial_count > 1:
        log_warning("Only the workflow searches, so this training ignores search.trial_count.")
    check_output_path(out, dataset.list_input_files(split, labels), ".safetensors")
    inputs = load_training_inputs(dataset, split, labels)
    provenance = describe_provenance(inputs, method, dataset.settings)
    header = build_model_header(provenance, inputs, dataset)
    check_replaceable(out, provenance, overwrite, model_io.read_provenance)

    with open_scratch_directory(out, scratch) as scratch_directory, ExitStack() as stack:
        with suppress(RedomainError):
            if model_io.read_header(out)["identity"] == header["identity"]:
                log_info(f"{out} is up to date")
                return out
        if scratch:
            index_directory = Path(scratch, "trained")
            if model := stack.enter_context(find_equivalent_model(out, header, index_directory)):
                copy_model(model, out, header)
                log_info(
                    f"{_format_run_name(header)}: copied {model}, which was trained on the same "
                    "domains"
                )
                return out
        _train_model(out, header, inputs, dataset, scratch_directory)
    return out


def _train_model(
    out: Path,
    header: ModelHeader,
    inputs: TrainingInputs,
    dataset: Dataset,
    scratch_directory: Path,
) -> None:
    """Load the images or their cached features, train, and save. It completes `header`."""
    settings, train_settings = dataset.settings, dataset.settings.train
    pixels = dataset.load_pixels(inputs.rows["path"], train_settings.image_size, scratch_directory)
    pixels = pixels.fit_preprocessing(inputs.is_train)
    header["preprocessing"] = asdict(pixels.preprocessing)
    with ExitStack() as stack:
        features, weights_file, dtype = None, None, torch.float32
        if train_settings.freeze_backbone:
            (source,) = job_keys.list_feature_sources("train", header["method"], settings)
            features = FeatureCache(source, settings).load_embeddings(pixels)
            header["frozen_backbone"] = describe_backbone(source, features.shape[1], out)
            device = devices.configure_process(torch.device("cpu"))  # steps too small for a GPU
        else:
            workload = _describe_workload(header["method"], inputs, train_settings)
            device = stack.enter_context(devices.acquire_device(settings.compute, workload))
            weights_file = pretrained_weights.locate_weights(
                train_settings.backbone, train_settings.weights
            )
            dtype = devices.choose_dtype(train_settings.precision, device)

        def load_inputs(indices: np.ndarray) -> DeviceInputs:
            if features is not None:
                return DeviceFeatures(features[indices])
            return DeviceImages(pixels.select(indices), train_settings.image_size, device)

        stack.enter_context(torch.random.fork_rng([]))
        torch.default_generator.manual_seed(header["seed"])
        objective = model_io.build_objective(
            header, device, dtype, weights_file, images=len(inputs.training_domains)
        )
        checkpoint = Checkpoint(
            scratch_directory, header["identity"], settings.compute.checkpoint_seconds
        )
        header = {**header, **describe_machines(checkpoint, device, dtype)}
        snapshots = _fit_objective(objective, header, inputs, load_inputs, settings, checkpoint)
        novelty = None
        if header["target"] is None:  # a final model; a table's runs stay small and fast
            header["calibration"], novelty = _calibrate_objective(
                objective, inputs, load_inputs, train_settings
            )
        model_io.save_model(out, objective, header, inputs.rows["sha256"], novelty, snapshots)
    duration = format_duration(header["train_seconds"])
    log_info(f"{_format_run_name(header)}: {header['steps']:,} steps in {duration}")


def _fit_objective(
    objective: Objective,
    header: ModelHeader,
    inputs: TrainingInputs,
    load_inputs: LoadInputs,
    settings: Settings,
    checkpoint: Checkpoint,
) -> dict[int, dict[str, Tensor]]:
    """Train `objective`, add the record to `header`, and return the trainer's snapshots."""
    train_settings, seed = settings.train, header["seed"]
    has_class_subsets = train_settings.class_subsets and objective.needs_class_pairs
    training = build_training_set(
        load_inputs(np.flatnonzero(inputs.is_train)),
        inputs.classes[inputs.is_train],
        inputs.training_domains,
        replace(train_settings, class_subsets=has_class_subsets),
        seed,
        objective.images_per_domain,
    )
    training = replace(training, has_shortcut=inputs.has_shortcut)
    if isinstance(objective.backbone, Adapter):
        objective.backbone.fit_standardisation(cast(Tensor, training.images.resident))

    metric = _choose_validation_metric(header["method"], inputs, train_settings)
    held_out = sample_balanced(
        np.flatnonzero(~inputs.is_train),
        inputs.given_domains if metric == "domain_mean" else inputs.groups,
        train_settings.validation_images,
    )

    def load_validation(indices: np.ndarray) -> ValidationSet:
        labels = (inputs.classes[indices], inputs.given_domains[indices], inputs.groups[indices])
        return ValidationSet(load_inputs(indices), *labels, metric)

    validation, name = load_validation(held_out), _format_run_name(header)
    trainer = Trainer(
        objective, training, train_settings, name, validation, settings.compute.cuda_graphs
    )
    header.update(trainer.fit(checkpoint))
    if isinstance(objective, SupportsRefit):
        by_group = held_out[np.argsort(inputs.groups[held_out], kind="stable")]
        halves = (load_validation(by_group[0::2]), load_validation(by_group[1::2]))
        result = cross_validate_refit(objective, *halves, seed)
        objective.refit(validation, seed)
    else:
        result = validation(objective)
    header["final_validation"] = result._asdict()  # by which a search ranks its trials
    return trainer.snapshots


def _calibrate_objective(
    objective: Objective, inputs: TrainingInputs, load_inputs: LoadInputs, settings: Train
) -> tuple[CalibrationHeader, dict[str, Tensor]]:
    """Return what `calibrate_model` does, for a bounded sample of the source images."""
    class_count, is_train = len(inputs.class_names), inputs.is_train
    reference_count, validation_count = get_sample_sizes(class_count, settings.freeze_backbone)
    cells = inputs.given_domains * class_count + inputs.classes
    sample = np.union1d(
        sample_balanced(np.flatnonzero(is_train), cells, reference_count),
        sample_balanced(np.flatnonzero(~is_train), np.zeros_like(cells), validation_count),
    )
    labels = (inputs.classes[sample], inputs.given_domains[sample], is_train[sample])
    return calibrate_model(objective, load_inputs(sample), *labels)


def _choose_validation_metric(method: str, inputs: TrainingInputs, settings: Train) -> str:
    corrects_shortcuts = registry.find_plugin("method", method).constants.get("CORRECTS_SHORTCUTS")
    if corrects_shortcuts and inputs.has_shortcut and settings.validation_metric == "domain_mean":
        return "group_mean"  # a mean over domains would reward the shortcut
    return settings.validation_metric


def _describe_workload(method: str, inputs: TrainingInputs, settings: Train) -> Workload | None:
    """Return what determines the GPU memory use. None for a custom method, whose use is unknown."""
    if registry.find_plugin("method", method).is_custom:
        return None
    batch_size = compute_batch_size(settings, inputs.domain_count)
    return Workload(settings.backbone, settings.image_size, len(inputs.rows), batch_size)


def _format_run_name(header: ModelHeader) -> str:
    fold = f" for {header['target']}" if header["target"] else ""
    return f"{header['method']}+{header['labeller']}{fold}, seed {header['seed']}"
