"""Asynchronous host-to-device transfer."""

import numpy as np
import torch


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return `array` as a tensor on `device`, without blocking. On the CPU it may share memory."""
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    if device.type == "cuda":  # a copy from pageable memory would synchronise with the GPU
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
