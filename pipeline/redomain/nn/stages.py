"""Access to the outputs of a network's stages, in one layout for all architectures."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile

from torch import Tensor, nn

# Maps a stage's index and output to a replacement of the same shape, or to None to keep it.
StageHook = Callable[[int, Tensor], Tensor | None]
_MAX_STAGE_COUNT = 5


def list_block_modules(network: nn.Module) -> list[nn.Module]:
    """Return the layers of timm's `feature_info`, or else the activations of the convolutions."""
    if isinstance(feature_info := getattr(network, "feature_info", None), list):
        return [network.get_submodule(stage_info["module"]) for stage_info in feature_info]
    layers = takewhile(lambda layer: not isinstance(layer, nn.Linear), network.modules())
    return [layer for layer in layers if isinstance(layer, nn.ReLU)]


def list_stage_modules(network: nn.Module) -> list[nn.Module]:
    """Return the modules that end the stages of `network`, in order.

    A ResNet has its stem and four stages. Of more than five blocks, such as a transformer's, the
    first and the last of each quarter are kept.
    """
    modules = list_block_modules(network)
    if type(network).__module__ == "timm.models.resnet":
        modules[0] = network.get_submodule("maxpool")  # timm's stem ends before the pooling
    if len(modules) <= _MAX_STAGE_COUNT:
        return modules
    return [modules[0], *(modules[-(-len(modules) * part // 4) - 1] for part in range(1, 5))]


@contextmanager
def hook_stages(network: nn.Module, hook: StageHook) -> Iterator[None]:
    """Call `hook` on each stage's output, as [image, channel, *position], within the context."""
    is_channels_first = getattr(network, "output_fmt", "NCHW") == "NCHW"

    def call_hook(index: int, _module: nn.Module, _inputs: object, output: Tensor) -> Tensor | None:
        channel_axis = 1 if is_channels_first and output.dim() == 4 else -1
        replacement = hook(index, output.movedim(channel_axis, 1))
        if replacement is None:
            return None
        return replacement.movedim(1, channel_axis).to(output.dtype)

    with ExitStack() as stack:
        for index, module in enumerate(list_stage_modules(network)):
            stack.enter_context(module.register_forward_hook(partial(call_hook, index)))
        yield


def compute_channel_moments(stage: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return each image's channel means and standard deviations, in fp32 and without gradients.

    `stage` is [image, channel, *position], and the results broadcast against it. `epsilon` is
    added to the unbiased variance.
    """
    stage, axes = stage.detach().float(), tuple(range(2, stage.dim()))
    mean = stage.mean(axes, keepdim=True)
    degrees_of_freedom = max(1, stage[0, 0].numel() - 1)
    variance = (stage - mean).square_().sum(axes, keepdim=True) / degrees_of_freedom
    return mean, (variance + epsilon).sqrt()
