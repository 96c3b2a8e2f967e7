"""Linear layers for fp32 inference on a CPU.

By default torch runs them with MKL, which is half as fast as oneDNN on AMD processors.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _OneDNNLinear(nn.Linear):
    """Computes `layer` with oneDNN, sharing its parameters."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self.train(layer.training)

    def forward(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs.to_mkldnn(), self.weight, self.bias).to_dense()


def convert_linear_layers(network: nn.Module) -> None:
    """Make each `nn.Linear` in `network` use oneDNN, in place, if torch was built with it."""
    if torch.backends.mkldnn.is_available():
        for name, layer in list(network.named_modules(remove_duplicate=False)):
            if type(layer) is nn.Linear:
                network.set_submodule(name, _OneDNNLinear(layer))
