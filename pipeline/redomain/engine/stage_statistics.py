"""Runs a frozen backbone, and records statistics of each of its stages."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from redomain.artifacts.job_keys import FeatureSource
from redomain.artifacts.pretrained_weights import locate_weights
from redomain.config.settings import Settings
from redomain.engine import devices
from redomain.engine.gpu_memory import Workload
from redomain.nn.backbones import Backbone
from redomain.nn.onednn import convert_linear_layers
from redomain.nn.stages import list_block_modules


class StageStatistics(NamedTuple):
    """Per-channel statistics of one network stage's output, over spatial positions."""

    mean: Tensor
    deviation: Tensor
    maximum: Tensor
    summary: Tensor  # a transformer's class token; no columns otherwise


class StageRecorder:
    """Calls `backbone` in evaluation mode, on `device`."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        self.backbone, self.device = backbone.to(device).eval(), device

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, list[StageStatistics]]:
        """Return the backbone's output for `images`, and its stages' statistics in order."""
        stages: list[StageStatistics] = []
        with ExitStack() as stack:
            for module in list_block_modules(self.backbone.network):
                stack.enter_context(
                    module.register_forward_hook(
                        lambda _module, _inputs, output: stages.append(
                            self._compute_statistics(output)
                        )
                    )
                )
            return self.backbone(images), stages

    def _compute_statistics(self, output: Tensor | tuple[Tensor, ...]) -> StageStatistics:
        network = self.backbone.network
        if not isinstance(output, Tensor):  # some stages return the tokens and their grid size
            output = output[0]
        if output.dim() == 4 and getattr(network, "output_fmt", "NCHW") == "NCHW":
            output = output.permute(0, 2, 3, 1)
        tokens = output.reshape(len(output), -1, output.shape[-1]).float()
        prefix_count = min(getattr(network, "num_prefix_tokens", 0), tokens.shape[1] - 1)
        patches = tokens[:, prefix_count:]
        mean = patches.mean(1)
        deviation = (patches - mean[:, None]).square_().mean(1).sqrt()
        summary = tokens[:, : min(prefix_count, 1)].flatten(1).clone()
        return StageStatistics(mean, deviation, patches.amax(1), summary)


def build_frozen_backbone(
    name: str, image_size: int, weights: Path | None, dtype: torch.dtype = torch.float32
) -> Backbone:
    """Build a backbone for inference. Without `weights`, it is the same in every call."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return Backbone(name, image_size, weights, True, dtype)


@contextmanager
def open_recorder(
    source: FeatureSource,
    settings: Settings,
    resident_count: int = 0,
    reserved_device: torch.device | None = None,
) -> Iterator[StageRecorder]:
    """Yield `source` on `reserved_device`, or else on a device that this function acquires.

    `resident_count` is the number of images that the caller may keep on the device.
    """
    workload = Workload(source.backbone, source.image_size, resident_count)
    with (
        nullcontext(reserved_device)
        if reserved_device
        else devices.acquire_device(settings.compute, workload)
    ) as device:
        dtype = devices.choose_dtype(settings.train.precision, device)
        weights = locate_weights(source.backbone, source.weights)
        backbone = build_frozen_backbone(source.backbone, source.image_size, weights, dtype)
        if device.type == "cpu" and dtype == torch.float32:
            convert_linear_layers(backbone)
        yield StageRecorder(backbone, device)
