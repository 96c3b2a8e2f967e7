"""The frozen backbone of a model that was trained on cached features.

The model's file holds only the adapter and the head, and identifies the backbone's weights by
their hash. Random weights exist nowhere else, so it holds those too.
"""

from pathlib import Path

from torch import Tensor

from redomain.artifacts import pretrained_weights
from redomain.artifacts.header_types import FrozenBackboneHeader, ModelHeader
from redomain.artifacts.job_keys import FeatureSource
from redomain.engine.stage_statistics import build_frozen_backbone
from redomain.errors import RedomainError
from redomain.nn.adapter import Adapter
from redomain.nn.backbones import Backbone
from redomain.utils.filesystem import get_relative_path

EMBEDDED_PREFIX = "frozen_backbone."  # of the tensors of a backbone with random weights


class AdaptedBackbone(Backbone):
    """A frozen backbone followed by its trained adapter."""

    adapter: Adapter

    def forward(self, images: Tensor, extra_channels: Tensor | None = None) -> Tensor:
        return self.adapter(super().forward(images, extra_channels))


def describe_backbone(source: FeatureSource, width: int, model: Path) -> FrozenBackboneHeader:
    """Return what the file `model` must record in order to find the weights of `source`."""
    file = pretrained_weights.locate_weights(source.backbone, source.weights)
    if file is None:
        return {"width": width, "weights": "random", "sha256": None}
    is_pretrained = source.weights == "pretrained"
    return {
        "width": width,
        "weights": "pretrained" if is_pretrained else get_relative_path(file, model.parent),
        "sha256": pretrained_weights.compute_fingerprint(source.backbone, source.weights, True),
    }


def list_embedded_tensors(header: ModelHeader) -> dict[str, Tensor]:
    """Return the backbone's tensors that the model with `header` must store."""
    if not (frozen := header.get("frozen_backbone")) or frozen["sha256"]:
        return {}
    backbone = build_frozen_backbone(
        header["train"]["backbone"], header["train"]["image_size"], None
    )
    return backbone.state_dict(prefix=EMBEDDED_PREFIX)


def locate_source(model: Path, header: ModelHeader) -> FeatureSource | None:
    """Return the features that the file `model` was trained on, or None if it embeds its backbone.

    A weights file may be at its recorded path, or in the directory of `model`.

    Raises:
        RedomainError: The weights are missing, or differ from those used in training.
    """
    if not (frozen := header.get("frozen_backbone")) or not frozen["sha256"]:
        return None
    backbone, recorded = header["train"]["backbone"], frozen["weights"]
    files = (model.parent / recorded, model.parent / Path(recorded).name)
    candidates = [recorded] if recorded == "pretrained" else map(str, filter(Path.is_file, files))
    for weights in [*candidates, *map(str, model.parent.glob(f"{frozen['sha256']}.*"))]:
        if pretrained_weights.compute_fingerprint(backbone, weights, True) == frozen["sha256"]:
            return FeatureSource(backbone, weights, header["train"]["image_size"])
    name = f"{frozen['sha256']}.safetensors" if recorded == "pretrained" else Path(recorded).name
    raise RedomainError(
        f"{model} needs the weights of {backbone} that it was trained with (SHA-256 "
        f"{frozen['sha256']}), but {recorded!r} is missing or differs. Put them in "
        f"{model.parent / name}."
    )


def build_adapted_backbone(
    model: Path, header: ModelHeader, adapter: Adapter, embedded_state: dict[str, Tensor]
) -> AdaptedBackbone:
    """Join the backbone of the file `model` with its `adapter`."""
    source, train = locate_source(model, header), header["train"]
    weights = source and pretrained_weights.locate_weights(source.backbone, source.weights)
    backbone = AdaptedBackbone(train["backbone"], train["image_size"], weights, True)
    if source is None:
        backbone.load_state_dict(embedded_state)
    backbone.adapter = adapter
    return backbone
