"""An upper estimate of a job's GPU memory, computed on the CPU before it reserves a GPU."""

from dataclasses import dataclass

import torch
from torch import Tensor

from redomain.batching.batches import INFERENCE_BATCH_SIZE, RESIDENT_MEMORY_FRACTION
from redomain.data.image_cache import get_cached_side
from redomain.nn.backbones import Backbone

_OVERHEAD_BYTES = 2 * 10**9  # the CUDA context, and the libraries' workspaces
_WEIGHT_COPY_COUNT = 16  # weights, gradients, Adam's moments, SWAD's sums and folded kernels
_FRAGMENTATION_FACTOR = 1.25


@dataclass(frozen=True)
class Workload:
    """The properties of a job that determine its GPU memory use."""

    backbone: str
    image_size: int
    image_count: int = 0  # images that may be resident in GPU memory
    training_batch_size: int = 0  # 0 for inference only

    def estimate_bytes(self, gpu_bytes: int) -> int:
        """Estimate the peak memory use on a GPU whose total memory is `gpu_bytes`.

        Assumes the worst case: fp32 and unfolded BatchNorm.
        """
        backbone = Backbone(self.backbone, self.image_size)
        weight_bytes = sum(weight.nbytes for weight in backbone.parameters())
        # The difference cancels the weights, which are saved for backward too.
        image_bytes = _measure_saved_bytes(backbone, 3) - _measure_saved_bytes(backbone, 2)
        # Inference retains far fewer activations per image than training does.
        batch_size = self.training_batch_size + INFERENCE_BATCH_SIZE // 4
        resident_bytes = self.image_count * get_cached_side(self.image_size) ** 2 * 3
        return int(
            _OVERHEAD_BYTES
            + weight_bytes * (_WEIGHT_COPY_COUNT if self.training_batch_size else 2)
            + image_bytes * batch_size * _FRAGMENTATION_FACTOR
            + min(resident_bytes, RESIDENT_MEMORY_FRACTION * gpu_bytes)
        )


def _measure_saved_bytes(backbone: Backbone, batch_size: int) -> int:
    """Return the size of the tensors that one forward pass saves for backward."""
    saved_tensors: dict[int, Tensor] = {}

    def record_tensor(tensor: Tensor) -> None:
        saved_tensors[tensor.untyped_storage().data_ptr()] = tensor.detach()

    hooks = torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda _: torch.empty(0))
    with torch.enable_grad(), hooks:
        backbone(torch.zeros(batch_size, 3, backbone.image_size, backbone.image_size))
    return sum(tensor.untyped_storage().nbytes() for tensor in saved_tensors.values())
