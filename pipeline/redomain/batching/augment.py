"""torchvision's augmentation, drawn for each image but applied to a whole batch on its device.

The host draws one row of parameters per image. The device applies them with operations whose shapes
do not depend on the draws, so that a training step can be captured as one CUDA graph.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from redomain.config.settings import Augment

_ASPECT_RATIOS = (3 / 4, 4 / 3)
_CROP_ATTEMPTS = 10
_HUE_INDEX = 3  # in ColorJitter's adjustments, after brightness, contrast and saturation


class Padding(NamedTuple):
    """Marks the images of a batch that occupy only the top left `native_size` pixels."""

    is_padded: Tensor  # bool [image]
    native_size: int


def resize_images(pixels: Tensor, size: int, padding: Padding | None = None) -> Tensor:
    """Convert uint8 [image, y, x, channel] to float [image, channel, size, size] in [0, 1]."""
    if padding:
        unpadded = resize_images(pixels[:, : padding.native_size, : padding.native_size], size)
        return unpadded.where(padding.is_padded[:, None, None, None], resize_images(pixels, size))
    images = pixels.permute(0, 3, 1, 2)
    if not images.is_cpu:  # only the CPU has the much faster kernel for uint8
        images = images.float()
    return F.interpolate(images, (size, size), mode="bilinear", antialias=True) / 255


def draw_parameters(sizes: np.ndarray, settings: Augment, rng: np.random.Generator) -> np.ndarray:
    """Sample [image, parameter] for `augment`: the crop box, the grayscale flag, then any jitter.

    `sizes` holds the width and height of each original image.
    """
    count = len(sizes)
    boxes = draw_crops(sizes, settings.crop_scale, rng)
    columns = [flip_boxes(boxes, settings.flip & (rng.random(count) < 0.5))]
    if settings.jitter:
        columns.append(encode_jitter(*draw_jitter(count, settings.jitter, rng)))
    columns.insert(1, rng.random((count, 1)) < settings.grayscale)
    return np.hstack(columns, dtype=np.float32)


def augment_images(
    pixels: Tensor, parameters: Tensor, size: int, padding: Padding | None = None
) -> Tensor:
    """Convert `pixels` like `resize`, with the crop, flip, jitter and grayscale in `parameters`."""
    boxes, is_grayscale, jitter_parameters = parameters.tensor_split([4, 5], 1)
    if padding:
        scale = padding.native_size / pixels.shape[1]
        boxes = (boxes * scale).where(padding.is_padded[:, None], boxes)
    images = crop_images(pixels, boxes, size)
    if jitter_parameters.numel():
        images = apply_jitter(images, jitter_parameters)
    return images.lerp_(_convert_to_grayscale(images), is_grayscale[..., None, None])


def draw_crops(sizes: np.ndarray, min_area_fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Sample RandomResizedCrop's left, top, width and height, as fractions of the image `sizes`."""
    if min_area_fraction == 1:
        return np.tile([0.0, 0.0, 1.0, 1.0], (len(sizes), 1))
    attempts_shape = (len(sizes), _CROP_ATTEMPTS)
    area = sizes.prod(1, dtype=float)[:, None] * rng.uniform(min_area_fraction, 1, attempts_shape)
    min_log_ratio, max_log_ratio = np.log(_ASPECT_RATIOS)
    ratio = np.exp(rng.uniform(min_log_ratio, max_log_ratio, attempts_shape))
    candidates = np.sqrt(np.stack([area * ratio, area / ratio], -1)).round()
    is_valid = ((candidates > 0) & (candidates <= sizes[:, None])).all(-1)
    # If no attempt is valid, use the largest central crop with an allowed aspect ratio.
    central_extent = np.minimum(sizes, (sizes[:, ::-1] * _ASPECT_RATIOS[1]).round())
    has_valid_attempt = is_valid.any(1, keepdims=True)
    extent = np.where(
        has_valid_attempt, candidates[np.arange(len(sizes)), is_valid.argmax(1)], central_extent
    )
    max_offset = (sizes - extent).astype(int)
    corner = np.where(has_valid_attempt, rng.integers(max_offset + 1), max_offset // 2)
    return np.concatenate([corner / sizes, extent / sizes], 1)


def flip_boxes(boxes: np.ndarray, is_flipped: np.ndarray) -> np.ndarray:
    """Mirror the boxes where `is_flipped`: these start at the right edge, with negative width."""
    left, top, width, height = boxes.T
    return np.stack(
        [left + is_flipped * width, top, np.where(is_flipped, -width, width), height], 1
    )


def crop_images(pixels: Tensor, boxes: Tensor, size: int) -> Tensor:
    """Resample the `boxes` of uint8 `pixels` to float [image, channel, size, size] in [0, 1]."""
    centres = (torch.arange(size, device=pixels.device) + 0.5) / size
    # grid_sample's coordinates run from -1 to 1: [image, (x, y), pixel].
    x, y = (2 * (boxes[:, :2, None] + boxes[:, 2:, None] * centres) - 1).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), -1)
    images = pixels.permute(0, 3, 1, 2).float()
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False).div_(255)


def draw_jitter(
    count: int, strength: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Sample ColorJitter's brightness, contrast, saturation and hue amounts, and their order."""
    factors = rng.uniform(1 - strength, 1 + strength, (count, 3))
    hue_shifts = rng.uniform(-1, 1, (count, 1)) * min(strength, 0.5)
    order = rng.permuted(np.tile(np.arange(4), (count, 1)), axis=1)
    return np.hstack([factors, hue_shifts]).astype(np.float32), order


def encode_jitter(amounts: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return [image, 19]: the hue shift, then the weights of three blends before and three after.

    Brightness, contrast and saturation each blend the image with black, with its mean gray value
    or with its grayscale. So six blends, of which three are the identity, express every order.
    """
    blends = np.tile([1.0, 0.0, 0.0], (len(order), 2 * _HUE_INDEX, 1))
    ranks = order.argsort(1)
    is_after_hue = ranks[:, :_HUE_INDEX] > ranks[:, _HUE_INDEX:]
    factors = amounts[:, :_HUE_INDEX, None]
    weights = np.concatenate([factors, (1 - factors) * np.eye(_HUE_INDEX)[:, 1:]], 2)
    indices = ranks[:, :_HUE_INDEX] + (_HUE_INDEX - 1) * is_after_hue
    np.put_along_axis(blends, indices[..., None], weights, 1)
    return np.hstack([amounts[:, _HUE_INDEX:], blends.reshape(len(order), -1)], dtype=np.float32)


def apply_jitter(images: Tensor, parameters: Tensor) -> Tensor:
    """Apply the `parameters` of `encode_jitter`. Overwrites `images`."""
    hue_shift, blends = parameters[..., None, None].tensor_split([1], 1)
    for index, weights in enumerate(blends.split(3, 1)):
        if index == _HUE_INDEX:
            images = _shift_hue(images, hue_shift)
        images = _blend_images(images, *weights.split(1, 1))
    return images


def _convert_to_grayscale(images: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    return (0.299 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)


def _blend_images(
    images: Tensor, image_weight: Tensor, mean_weight: Tensor, gray_weight: Tensor
) -> Tensor:
    gray = _convert_to_grayscale(images)
    mean = gray.mean((2, 3), keepdim=True)
    offset = gray.mul_(gray_weight).add_(mean * mean_weight)
    return torch.addcmul(offset, images, image_weight, out=images).clamp_(0, 1)


def _shift_hue(images: Tensor, hue_shift: Tensor) -> Tensor:
    """Rotate the HSV hue by `hue_shift` of a circle. Internally, the unit is 1/6 of a circle."""
    red, green, blue = images.split(1, 1)
    value = torch.maximum(red, green).maximum(blue)
    chroma = value - torch.minimum(red, green).minimum(blue)
    # The hue's distance from red is at most 3, and its sign is that of green - blue.
    distance_from_red = (value - red).add_(green).add_(blue).sub_(value - chroma, alpha=2)
    hue = (
        distance_from_red.div_(chroma.clamp_min(1e-12)).copysign_(green - blue).add_(6 * hue_shift)
    )
    # A channel is at its maximum within distance 1 of its primary hue, and its minimum beyond 2.
    primary_hues = torch.arange(0.0, 6, 2, device=images.device).view(1, 3, 1, 1)
    distance = hue - primary_hues
    distance.sub_((distance / 6).round_(), alpha=6).abs_()
    return torch.addcmul(value, distance.sub_(1).clamp_(0, 1), chroma, value=-1)
