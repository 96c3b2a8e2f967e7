"""Writes a model in formats that need no redomain: a timm model directory, and ONNX."""

import json
import logging
import warnings
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from redomain.artifacts import headers
from redomain.artifacts.header_types import CalibrationHeader, ExportConfig, ModelHeader
from redomain.artifacts.overwrite import check_output_path, check_replaceable, write_output
from redomain.artifacts.pretrained_weights import NON_TIMM_BACKBONES, get_timm_name
from redomain.data.image_cache import get_cached_side
from redomain.engine import model_io
from redomain.engine.calibration import compute_logits_and_embeddings
from redomain.engine.frozen_backbone import AdaptedBackbone
from redomain.engine.objective import Objective
from redomain.errors import RedomainError
from redomain.nn.novelty import NoveltyScorer
from redomain.utils.filesystem import PathLike
from redomain.utils.progress import log_warning

_NOVELTY_FILE, _SCORES_FILE = "novelty.safetensors", "model_with_scores.onnx"
# config.json is written last, as it marks a complete export.
_FILE_NAMES = ("model.safetensors", "model.onnx", _NOVELTY_FILE, _SCORES_FILE, "config.json")
_SCORE_NAMES = ("probabilities", "ood_score", "is_ood", "embedding")


class _CalibratedNetwork(nn.Module):
    """Returns the logits divided by the temperature, and then the outputs in `_SCORE_NAMES`."""

    def __init__(
        self, objective: Objective, scorer: NoveltyScorer, calibration: CalibrationHeader
    ) -> None:
        super().__init__()
        self.objective, self.scorer, self.calibration = objective, scorer, calibration

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        logits, embeddings = compute_logits_and_embeddings(self.objective, images)
        logits, scores = logits / self.calibration["temperature"], self.scorer(embeddings)
        is_ood = scores > self.calibration["ood_threshold"]
        return logits, logits.softmax(1), scores, is_ood, embeddings


def export(model: PathLike, out: PathLike, overwrite: bool = False) -> Path:
    """Write model.safetensors, model.onnx and config.json into the directory `out`.

    A calibrated model's logits include its temperature, and it also gets novelty.safetensors and
    model_with_scores.onnx.

    Returns:
        `out`.

    Raises:
        RedomainError: The method predicts from a whole batch, or a file may not be replaced.
    """
    model, out = Path(model), Path(out)
    header = model_io.read_header(model)
    objective = model_io.load_model(model, torch.device("cpu"))
    if objective.predicts_from_batch:
        raise RedomainError(
            f"{header['method']} predicts from a whole batch of one domain, so it cannot be "
            "exported. Use `redomain predict`, or fit another method."
        )
    if out.is_file():
        raise RedomainError(f"--out {out} is a file. Give a directory for the export's files.")
    provenance = {"model": header["identity"]}
    for name in _FILE_NAMES:
        check_output_path(out / name, [model], Path(name).suffix)
        check_replaceable(out / name, provenance, overwrite)
    config, size = _build_config(header, objective), objective.backbone.input_size
    tensors, backbone = objective.state_dict(), header["train"]["backbone"]
    calibration, scorer = header.get("calibration"), model_io.load_novelty_scorer(model)
    temperature = calibration["temperature"] if calibration else 1.0
    if calibration and scorer:
        config["calibration"] = {
            "temperature": temperature,
            "is_applied_to_logits": True,
            "ood_threshold": calibration["ood_threshold"],
            "neighbour_rank": scorer.neighbour_rank,
        }
    timm_fields: dict[str, Any] = {}
    if backbone not in NON_TIMM_BACKBONES and (
        converted := _convert_to_timm(objective, get_timm_name(backbone), size, temperature)
    ):
        tensors, timm_fields = converted
        timm_fields["pretrained_cfg"] |= _build_timm_input_config(config)
    else:
        log_warning(f"timm has no network like {header['method']}'s on {backbone}. Use model.onnx.")

    config_text = json.dumps({**timm_fields, **config}, indent=2, ensure_ascii=False) + "\n"
    contents = _serialise_onnx(objective, scorer, calibration, config_text) | {
        "model.safetensors": model_io.serialise_tensors(tensors, {"config": config_text}),
        "config.json": config_text.encode(),
    }
    if scorer:
        contents[_NOVELTY_FILE] = model_io.serialise_tensors(
            scorer.state_dict(), {"config": config_text}
        )
    (out / "config.json").unlink(missing_ok=True)
    for name in _FILE_NAMES:
        if name in contents:
            write_output(out / name, contents[name], provenance)
        else:  # another model's file would give wrong scores
            (out / name).unlink(missing_ok=True)
    return out


def _build_config(header: ModelHeader, objective: Objective) -> ExportConfig:
    backbone = objective.backbone
    sizes = dict.fromkeys([backbone.image_size, backbone.input_size])
    preprocessing = {
        "colour": "upright RGB, with transparency on white",
        "resize_in_turn": [
            {"size": [get_cached_side(backbone.image_size)] * 2, "interpolation": "bicubic"},
            *({"size": [size] * 2, "interpolation": "bilinear"} for size in sizes),
        ],
        "input_size": [3, backbone.input_size, backbone.input_size],
        "scale": 1 / 255,
        "mean": [round(value, 6) for value in backbone.mean.flatten().tolist()],
        "std": [round(value, 6) for value in backbone.deviation.flatten().tolist()],
        **header.get("preprocessing", {}),  # intensity_ranges and native_size
    }
    config = ExportConfig(
        label_names=header["classes"],
        num_classes=len(header["classes"]),
        preprocessing=preprocessing,
        method=header["method"],
        backbone=header["train"]["backbone"],
    )
    return headers.add_format_fields("export", config)


def _build_timm_input_config(config: ExportConfig) -> dict[str, Any]:
    """Return the closest preprocessing that timm's transform supports: one resize, no crop."""
    input_config = {key: config["preprocessing"][key] for key in ("input_size", "mean", "std")}
    return input_config | {"interpolation": "bilinear", "crop_pct": 1.0, "crop_mode": "squash"}


def _convert_to_timm(
    objective: Objective, name: str, size: int, temperature: float
) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Return the state_dict and config of the equivalent timm network, or None if none exists."""
    import timm

    pretrained_config = timm.models.get_pretrained_cfg(name)
    arguments = (
        {"img_size": size} if pretrained_config and pretrained_config.fixed_input_size else {}
    )
    class_count, architecture = objective.task.class_count, name.partition(".")[0]
    network = timm.create_model(architecture, num_classes=class_count, **arguments)  # type: ignore[arg-type]
    network.load_state_dict(objective.backbone.network.state_dict(), strict=False)
    weight, bias = objective.classifier.weight.data, objective.classifier.bias.data
    if isinstance(objective.backbone, AdaptedBackbone):
        weight, bias = objective.backbone.adapter.fold_into(objective.classifier)
    heads = network.get_classifier()  # type: ignore[operator]
    try:
        for head in heads if isinstance(heads, tuple) else [heads]:  # a distilled network has two
            head.weight.data = weight.detach().view_as(head.weight) / temperature
            head.bias.data = bias.detach() / temperature
    except AttributeError, RuntimeError:  # a head that is not one linear layer
        return None
    images = torch.rand(2, 3, size, size)
    with torch.no_grad():
        logits = network.eval()(objective.backbone.normalise(images))
        if not torch.allclose(logits * temperature, objective(images), rtol=1e-3, atol=1e-3):
            return None
    config = {"num_classes": class_count, "fixed_input_size": bool(arguments)}
    config |= {key: network.pretrained_cfg.get(key) for key in ("first_conv", "classifier")}  # type: ignore[union-attr,operator]
    description = {"architecture": architecture, "model_args": arguments, "pretrained_cfg": config}
    return network.state_dict(), description


def _serialise_onnx(
    objective: Objective,
    scorer: NoveltyScorer | None,
    calibration: CalibrationHeader | None,
    config: str,
) -> dict[str, bytes]:
    """Return the ONNX files by name. Programs unpack model.onnx's outputs, so it has only one."""
    from onnxscript.optimizer import remove_unused_nodes

    # It takes normalised images, as timm's network does, so that one preprocessing serves both.
    objective = deepcopy(objective)
    size = objective.backbone.image_size = objective.backbone.input_size
    objective.backbone.mean.fill_(0)
    objective.backbone.deviation.fill_(1)
    network: nn.Module = objective
    if scorer and calibration:
        network = _CalibratedNetwork(objective, scorer, calibration).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # about the exporter's own internals
        program = torch.onnx.export(
            network,
            (torch.zeros(2, 3, size, size),),
            input_names=["images"],
            output_names=["logits", *(_SCORE_NAMES if scorer else ())],
            dynamic_shapes=({0: "batch"},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["config"] = config
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    contents = {}
    if scorer:
        contents[_SCORES_FILE] = program.model_proto.SerializeToString()
        for _ in _SCORE_NAMES:
            program.model.graph.outputs.pop()
        remove_unused_nodes(program.model)
    return contents | {"model.onnx": program.model_proto.SerializeToString()}
