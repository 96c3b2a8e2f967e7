"""Pixel statistics of the camera and lighting, to which pretrained networks are often invariant."""

import torch
import torch.nn.functional as F
from torch import Tensor

_QUANTILES = (0.02, 0.1, 0.5, 0.9, 0.98)


def compute_photometry(images: Tensor) -> Tensor:
    """Return exposure, white balance, saturation, sharpness, noise and border statistics.

    Args:
        images: [image, 3, y, x] RGB values in [0, 1].
    """
    thumbnails = F.adaptive_avg_pool2d(images, min(28, images.shape[-1]))
    red, green, blue = (thumbnails + 0.03).log().unbind(1)
    chroma = thumbnails.amax(1) - thumbnails.amin(1)
    planes = torch.stack([*thumbnails.unbind(1), red - green, blue - green, chroma], 1)
    border = torch.cat(
        [thumbnails[..., [0, -1], :], thumbnails[..., [0, -1]].transpose(2, 3)], 3
    ).flatten(2)
    statistics = [_compute_quantiles(planes), border.mean(2), (border.std(2) + 0.003).log()]

    # High-pass magnitude at each scale: low quantiles measure noise, high quantiles sharpness.
    level = torch.stack([images.mean(1), images[:, 0] - images[:, 2]], 1)
    for _ in range(3):
        detail = (level[..., 1:-1, 1:-1] - F.avg_pool2d(level, 3, 1)).abs()
        statistics.append(
            (_compute_quantiles(F.avg_pool2d(detail, min(4, detail.shape[-1]))) + 3e-4).log()
        )
        level = F.avg_pool2d(level, 2)
    return torch.cat(statistics, 1)


def _compute_quantiles(planes: Tensor) -> Tensor:
    ordered = planes.flatten(2).sort().values
    return ordered[..., [int(quantile * ordered.shape[2]) for quantile in _QUANTILES]].flatten(1)
