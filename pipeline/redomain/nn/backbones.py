"""Feature extraction networks. Only these run in bf16; heads and losses are always fp32."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from pickle import UnpicklingError
from typing import Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from redomain.artifacts.pretrained_weights import check_backbone_name, get_timm_name
from redomain.errors import RedomainError
from redomain.nn import stages
from redomain.nn.batchnorm_folding import fold_batchnorm

# timm's BatchNorm variants, such as BatchNormAct2d and SyncBatchNormAct, are subclasses of these.
BATCHNORM_TYPES = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)

_NETWORK_STRIDE = 32  # total downsampling factor of a typical convolutional network
_LOADING_ERRORS = (
    RuntimeError,
    KeyError,
    AttributeError,
    SafetensorError,
    UnpicklingError,
    EOFError,
)


class Backbone(nn.Module):
    """Maps RGB images in [0, 1] to `width` features.

    Args:
        name: `small_cnn`, `digits_cnn`, `alexnet` or a timm architecture.
        image_size: The side length of the images, in pixels.
        weights: A safetensors or state_dict file, or None for random initialisation.
        freeze_batchnorm: Whether BatchNorm statistics stay fixed. Scale and shift still train.
        dtype: The compute precision. Parameters are always fp32.

    Raises:
        RedomainError: `weights` cannot be loaded, or the network does not support `image_size`.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        name: str,
        image_size: int,
        weights: Path | None = None,
        freeze_batchnorm: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.freeze_batchnorm, self.dtype = freeze_batchnorm, dtype
        self.is_pretrained = weights is not None
        self.image_size = image_size  # of the images passed to `forward`
        self.input_size = image_size  # of the network's input, which `enlarge` can increase
        try:
            state = _read_state_dict(weights) if weights else None
            if name in _NON_TIMM_BUILDERS:
                self.network, self.width, normalisation = _NON_TIMM_BUILDERS[name](image_size)
                if state is not None:
                    _load_weights(self.network, state)
            else:
                self.network, self.width, normalisation = _build_timm_network(
                    name, image_size, state
                )
        except _LOADING_ERRORS as error:
            if weights is None:
                raise
            raise RedomainError(
                f"Cannot start {name} from {weights} ({' '.join(str(error).split())[:160]}). "
                "Provide all of its weights, as safetensors or as a state_dict in a .pth file."
            ) from None
        for key, values in zip(("mean", "deviation"), normalisation, strict=True):
            self.register_buffer(key, torch.tensor(values).view(3, 1, 1))
        if freeze_batchnorm and type(self.network).__module__ == "timm.models.resnet":
            fold_batchnorm(self.network)
        self.memory_format = _choose_memory_format(self.network)
        for weight in self.network.parameters():
            if weight.dim() == 4:  # Module.to would also convert 3-D convolution weights
                weight.data = weight.data.to(memory_format=self.memory_format)
        self.train()

    def forward(self, images: Tensor, extra_channels: Tensor | None = None) -> Tensor:
        """Return the features of `images`. `extra_channels` are appended after normalisation."""
        if self.input_size != self.image_size:
            images = F.interpolate(images, self.input_size, mode="bilinear")
        inputs = self.normalise(images)
        if extra_channels is not None:
            inputs = torch.cat([inputs, extra_channels], 1)
        return self.run(self.network, inputs)

    def compute_stages(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the features of `images`, and each stage's fp32 [image, channel, *position]."""
        outputs: list[Tensor] = []
        with self.hook_stages(lambda _, stage: outputs.append(stage.float())):
            return self(images), outputs

    def hook_stages(self, hook: stages.StageHook) -> AbstractContextManager[None]:
        """Return a context in which forward passes call `hook(index, output)` after each stage.

        `output` is [image, channel, *position], in the compute precision. A tensor that `hook`
        returns replaces it. `stages.list_stage_modules` defines the stages.
        """
        return stages.hook_stages(self.network, hook)

    def check_stage_indices(self, key: str, indices: Sequence[int]) -> None:
        """Raise RedomainError, naming the setting `key`, if `indices` is empty or out of range."""
        stage_count = len(stages.list_stage_modules(self.network))
        if not indices or max(indices) >= stage_count:
            raise RedomainError(
                f"Setting {key} is {list(indices)}, but the backbone has {stage_count} stages. "
                f"List one or more indices below {stage_count}."
            )

    def enlarge(self, factor: float) -> None:
        """Upscale inputs by at most `factor`, and at most to the pretraining size.

        Has no effect on a network that has a fixed input size or is not from timm.
        """
        config = getattr(self.network, "pretrained_cfg", None)
        if config and not config.get("fixed_input_size"):
            scaled_size = int(factor * self.image_size) // _NETWORK_STRIDE * _NETWORK_STRIDE
            self.input_size = max(self.image_size, min(scaled_size, config["input_size"][-1]))

    def normalise(self, images: Tensor) -> Tensor:
        """Standardise `images` with the network's channel means and standard deviations."""
        return (images - self.mean).div_(self.deviation)

    def run(self, network: nn.Module, inputs: Tensor) -> Tensor:
        """Apply `network` to `inputs` with this backbone's precision and memory format."""
        inputs = inputs.to(self.dtype, memory_format=self.memory_format)
        inputs = inputs.contiguous(memory_format=self.memory_format)  # `to` may keep the strides
        if self.dtype != torch.bfloat16:
            return network(inputs)
        with torch.autocast(inputs.device.type, torch.bfloat16):
            return network(inputs).float()

    def train(self, mode: bool = True) -> Self:
        """Set the training mode, keeping frozen BatchNorm layers in evaluation mode."""
        super().train(mode)
        for module in self.modules():
            if self.freeze_batchnorm and isinstance(module, BATCHNORM_TYPES):
                module.eval()
        return self


def _choose_memory_format(network: nn.Module) -> torch.memory_format:
    """Return channels-last, unless `network` applies a strided 1 × 1 convolution to the image.

    In that layout, oneDNN's backward pass for such a layer corrupts the heap (FastViT, MobileOne).
    """
    has_unsafe_layer = any(
        isinstance(layer, nn.Conv2d)
        and layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and layer.in_channels < 8
        for layer in network.modules()
    )
    return torch.contiguous_format if has_unsafe_layer else torch.channels_last


Normalisation = tuple[tuple[float, ...], tuple[float, ...]]
BuiltNetwork = tuple[nn.Module, int, Normalisation]
_CENTRED_NORMALISATION: Normalisation = ((0.5,) * 3, (0.5,) * 3)


def _build_small_cnn(image_size: int) -> BuiltNetwork:
    network = nn.Sequential()
    for in_channels, out_channels in [(3, 16), (16, 32), (32, 64)]:
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        network.extend([convolution, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels), nn.ReLU()])
    network.extend([nn.AdaptiveAvgPool2d(2), nn.Flatten()])
    return network, 64 * 2 * 2, _CENTRED_NORMALISATION


def _build_digits_cnn(image_size: int) -> BuiltNetwork:
    """Build the network of FVD's §4.3."""
    network = nn.Sequential()
    for in_channels in (3, 64, 64, 64):
        convolution = nn.Conv2d(in_channels, 64, 3, padding=1)
        # Without normalisation layers, activations vanish under the default initialisation.
        nn.init.kaiming_normal_(convolution.weight)
        network.extend([convolution, nn.ReLU(), nn.MaxPool2d(2)])
    return network.append(nn.Flatten()), 64 * (image_size // 16) ** 2, _CENTRED_NORMALISATION


def _build_alexnet(image_size: int) -> BuiltNetwork:
    from torchvision.models import alexnet

    if image_size < 63:
        raise RedomainError(f"alexnet needs a train.image_size of 63 or more, not {image_size}.")
    network = alexnet()
    del network.classifier[6]
    return network, 4096, ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


_NON_TIMM_BUILDERS = {
    "small_cnn": _build_small_cnn,
    "digits_cnn": _build_digits_cnn,
    "alexnet": _build_alexnet,
}


def _read_state_dict(file: Path) -> dict[str, Tensor]:
    if file.suffix.lower() in (".pth", ".pt", ".bin", ".tar"):
        state = torch.load(file, map_location="cpu", weights_only=True)
        return state.get("state_dict", state)
    return load_file(file)


def _load_weights(network: nn.Module, state: dict[str, Tensor]) -> None:
    network.load_state_dict({key: state[key] for key in network.state_dict()})


def _list_head_keys(name: str) -> set[str]:
    """Return the keys that `num_classes=0` removes, including hidden layers and second heads."""
    import timm

    with torch.device("meta"):
        full_state, headless_state = (
            timm.create_model(get_timm_name(name), num_classes=class_count).state_dict()
            for class_count in (2, 0)
        )
    return full_state.keys() - headless_state.keys()


def _build_timm_network(
    name: str, image_size: int, state: dict[str, Tensor] | None
) -> BuiltNetwork:
    import timm  # deferred: it takes seconds, and the demo's many short jobs do not need it

    check_backbone_name(name)  # timm could interpret a name from a model file as a hub address
    config = timm.models.get_pretrained_cfg(get_timm_name(name))
    overlay = None
    if state is not None:
        heads = config.classifier if config and config.classifier else ()
        prefixes = tuple(f"{head}." for head in ([heads] if isinstance(heads, str) else heads))
        head_keys = _list_head_keys(name)
        backbone_state = {
            key: tensor
            for key, tensor in state.items()
            if key not in head_keys and not key.startswith(prefixes)
        }
        if not backbone_state:
            raise KeyError("the file has no backbone weights")
        # If timm removed the head, it would load non-strictly and leave missing layers random.
        overlay = {"state_dict": backbone_state, "num_classes": 0, "label_offset": 0}
    network = None
    try:
        network = timm.create_model(
            get_timm_name(name),
            pretrained=state is not None,
            pretrained_cfg_overlay=overlay,
            num_classes=0,
            img_size=image_size if config and config.fixed_input_size else None,
        )
        with torch.no_grad():
            width = network.eval()(torch.zeros(1, 3, image_size, image_size)).shape[1]
    except (AssertionError, RuntimeError) as error:
        default_size = config.input_size[-1] if config else 224
        # In some networks with a fixed input size, the weight shapes depend on that size.
        is_resized = config and config.fixed_input_size and image_size != default_size
        is_size_error = is_resized and "size mismatch" in str(error)
        if network is None and isinstance(error, RuntimeError) and not is_size_error:
            raise  # the weights do not match the architecture
        raise RedomainError(
            f"{name} cannot take images of {image_size} px. "
            f"Set train.image_size to its {default_size}."
        ) from None
    data_config = timm.data.resolve_model_data_config(network)
    for network_config in (network.pretrained_cfg, network.default_cfg):
        network_config.pop("state_dict", None)  # type: ignore[union-attr,operator]
    return network, width, (data_config["mean"], data_config["std"])
