"""Folds frozen BatchNorm into the preceding convolution, keeping its scale and shift trainable.

With fixed statistics, norm(conv(x, w)) = conv(x, w·s) + (shift − mean·s), for s = scale / √var.
Scaling the kernel instead of the activations saves a pass over them, and their copy for backward.
"""

from itertools import pairwise
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn


class FoldedBatchNorm2d(nn.BatchNorm2d):
    """An identity layer that owns the tensors of `norm`, which a `FoldedConv2d` applies."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm.num_features, norm.eps, norm.momentum, device="meta")
        self.weight, self.bias = norm.weight, norm.bias
        self.running_mean, self.running_var = norm.running_mean, norm.running_var
        self.num_batches_tracked = norm.num_batches_tracked
        self.train(norm.training)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs


class FoldedConv2d(nn.Conv2d):
    """Computes `conv` and then the frozen `norm` as one convolution. It shares `conv.weight`."""

    def __init__(self, conv: nn.Conv2d, norm: FoldedBatchNorm2d) -> None:
        super().__init__(
            conv.in_channels,
            conv.out_channels,
            cast("tuple[int, int]", conv.kernel_size),
            cast("tuple[int, int]", conv.stride),
            cast("tuple[int, int]", conv.padding),
            cast("tuple[int, int]", conv.dilation),
            conv.groups,
            bias=False,
            device="meta",  # allocates nothing and draws no random numbers
        )
        self.weight = conv.weight
        # The tuple prevents registration as a submodule, which would add state_dict keys.
        self._norm_reference = (norm,)
        self.train(conv.training)

    def forward(self, inputs: Tensor) -> Tensor:
        (norm,) = self._norm_reference
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        kernel = self.weight * scale.view(-1, 1, 1, 1)
        bias = norm.bias - norm.running_mean * scale
        return F.conv2d(inputs, kernel, bias, self.stride, self.padding, self.dilation, self.groups)


def fold_batchnorm(resnet: nn.Module) -> None:
    """Replace each convolution and BatchNorm pair of a timm ResNet with folded layers, in place.

    The parameters and buffers, their order and their state_dict keys do not change.
    """
    # timm's ResNets register each norm directly after the convolution that produces its input.
    for parent in list(resnet.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if (
                type(conv) is nn.Conv2d
                and conv.bias is None
                and conv.padding_mode == "zeros"
                and type(norm) is nn.BatchNorm2d
            ):
                folded_norm = FoldedBatchNorm2d(norm)
                parent.register_module(conv_name, FoldedConv2d(conv, folded_norm))
                parent.register_module(norm_name, folded_norm)
