"""BatchNorm with separate batch statistics for each domain."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode


class DomainBatchNorm(TorchFunctionMode):
    """A context in which BatchNorm layers in training mode normalise each domain separately.

    The result equals one forward pass per domain, but other layers still see the whole batch.

    Args:
        get_sizes: Returns the image count of each domain, in batch order. An input whose length
            is not their sum, such as the images of one domain, is normalised as a whole.
    """

    def __init__(self, get_sizes: Callable[[], Sequence[int]]) -> None:
        super().__init__()
        self._get_sizes = get_sizes

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.batch_norm and kwargs["training"]:
            inputs, *statistics = args
            if len(inputs) == sum(sizes := list(self._get_sizes())):
                return torch.cat(
                    [func(part, *statistics, **kwargs) for part in inputs.split(sizes)]
                )
        return func(*args, **kwargs)
