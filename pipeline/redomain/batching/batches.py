"""Loads batches of cached images onto a device, for evaluation and for training."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from redomain.batching.augment import Padding, augment_images, draw_parameters, resize_images
from redomain.batching.sampling import Sampler
from redomain.batching.transfer import upload
from redomain.config.settings import Augment, Train
from redomain.data.image_cache import CachedImages
from redomain.utils.progress import track_batches

INFERENCE_BATCH_SIZE = 128
RESIDENT_MEMORY_FRACTION = 0.25  # of the free GPU memory; the rest is left for the network
_MAX_DOMAINS_PER_BATCH = 12  # where the batch grows with them


@dataclass(frozen=True)
class Batch:
    """Images and their labels, on the device."""

    images: Tensor  # float [image, channel, y, x] in [0, 1], or cached [image, feature]
    classes: Tensor
    domains: Tensor
    indices: Tensor  # each image's index in the training set
    spans: tuple[slice, ...] = ()  # runs of one domain; stage 2's batches are sorted by domain


class HostBatch(NamedTuple):
    """The host-side data from which `TrainingSet.build_batch` builds a `Batch`."""

    # [image, (class, domain, index, *augmentation parameters)], then any streamed pixels.
    arrays: tuple[np.ndarray, ...]
    spans: tuple[slice, ...]


class DeviceInputs(ABC):
    """A model's inputs, by image index: pixels, or cached features."""

    device: torch.device
    resident: Tensor | None  # all inputs, if they are on the device

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def load_plain(self, indices: np.ndarray) -> Tensor:
        """Return the inputs at `indices`, without augmentation."""

    def iterate_batches(self, description: str = "Computing features") -> Iterator[np.ndarray]:
        """Iterate over all image indices in batches, logging slow progress as `description`."""
        indices, starts = np.arange(len(self)), range(0, len(self), INFERENCE_BATCH_SIZE)
        return track_batches(
            description, [indices[start : start + INFERENCE_BATCH_SIZE] for start in starts]
        )

    def transform(
        self, pixels: Tensor, indices: Tensor, parameters: Tensor | None = None
    ) -> Tensor:
        """Convert the stored rows at `indices` to inputs."""
        return pixels


class DeviceFeatures(DeviceInputs):
    """Serves the rows of the [image, feature] tensor `features`, on its device."""

    resident: Tensor

    def __init__(self, features: Tensor) -> None:
        self.resident, self.device = features, features.device

    def __len__(self) -> int:
        return len(self.resident)

    def load_plain(self, indices: np.ndarray) -> Tensor:
        return self.resident[upload(indices, self.device)]


class DeviceImages(DeviceInputs):
    """Loads cached images onto `device`, resized to `size`.

    The pixels are resident in GPU memory if they fit, and are streamed from disk otherwise.
    """

    def __init__(self, pixels: CachedImages, size: int, device: torch.device) -> None:
        self.pixels, self.size, self.device = pixels, size, device
        self.resident = None
        self._is_padded = upload(pixels.is_padded, device) if pixels.is_padded.any() else None
        shape = (len(pixels), pixels.side, pixels.side, 3)
        if _fits_on_device(math.prod(shape), device):
            resident = torch.empty(shape, dtype=torch.uint8, device=device)
            for indices in self.iterate_batches("Copying to the GPU"):
                resident[indices[0] : indices[-1] + 1] = self._read_pixels(indices)
            self.resident = resident

    def __len__(self) -> int:
        return len(self.pixels)

    def load_plain(self, indices: np.ndarray) -> Tensor:
        """Return the images at `indices`, resized and not augmented."""
        return self.transform(self._read_pixels(indices), upload(indices, self.device))

    def load_augmented(
        self, indices: np.ndarray, settings: Augment, rng: np.random.Generator
    ) -> Tensor:
        """Return the images at `indices`, augmented with parameters sampled from `rng`."""
        parameters = draw_parameters(self.pixels.sizes[indices], settings, rng)
        return self.transform(
            self._read_pixels(indices),
            upload(indices, self.device),
            upload(parameters, self.device),
        )

    def transform(
        self, pixels: Tensor, indices: Tensor, parameters: Tensor | None = None
    ) -> Tensor:
        """Augment the `pixels` of the images at `indices`, or only resize without `parameters`."""
        padding = None
        if self._is_padded is not None and self.pixels.native_size:
            padding = Padding(self._is_padded[indices], self.pixels.native_size)
        if parameters is None:
            return resize_images(pixels, self.size, padding)
        return augment_images(pixels, parameters, self.size, padding)

    def _read_pixels(self, indices: np.ndarray) -> Tensor:
        if self.resident is not None:
            return self.resident[upload(indices, self.device)]
        return upload(self.pixels.read(indices), self.device)


def _fits_on_device(size_in_bytes: int, device: torch.device) -> bool:
    """Return whether `size_in_bytes` of pixels can be resident on `device`."""
    if device.type != "cuda":
        return False
    return size_in_bytes < RESIDENT_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]


@dataclass(frozen=True)
class TrainingSet:
    """Labelled training images, with their sampler and augmentation settings."""

    images: DeviceInputs
    classes: np.ndarray
    domains: np.ndarray
    sampler: Sampler
    augmentation: Augment | None
    has_shortcut: bool = False  # whether the labeller found that the domains follow the classes

    def load_batch(self, step: int) -> Batch:
        """Return the training batch of `step`, on the device."""
        return self._upload_batch(self.draw_batch(step))

    def iterate_plain_batches(self) -> Iterator[Batch]:
        """Yield every image once, in order and without augmentation."""
        for indices in self.images.iterate_batches():
            yield self._upload_batch(self._pack_batch(indices))

    def draw_batch(self, step: int) -> HostBatch:
        """Sample the host-side data of `step`. Its array shapes are the same in every step."""
        indices = self.sampler.draw_indices(step)
        if self.augmentation is None or not isinstance(self.images, DeviceImages):
            return self._pack_batch(indices)
        rng = np.random.default_rng([self.sampler.seed, step, 0, 2])
        sizes = self.images.pixels.sizes[indices]
        return self._pack_batch(indices, draw_parameters(sizes, self.augmentation, rng))

    def build_batch(
        self, spans: tuple[slice, ...], table: Tensor, pixels: Tensor | None = None
    ) -> Batch:
        """Build a batch on the device from the uploaded arrays of a `HostBatch`."""
        integer_columns, parameters = table.tensor_split([3], 1)
        classes, domains, indices = integer_columns.T.long().contiguous()
        if pixels is None:
            assert self.images.resident is not None
            pixels = self.images.resident[indices]
        images = self.images.transform(
            pixels, indices, parameters.float() if parameters.numel() else None
        )
        return Batch(images, classes, domains, indices, spans)

    def _pack_batch(self, indices: np.ndarray, *parameters: np.ndarray) -> HostBatch:
        domains = self.domains[indices]
        table = np.column_stack([self.classes[indices], domains, indices, *parameters])
        arrays = [table.astype(np.float64)]  # float64 represents the integers exactly
        if isinstance(self.images, DeviceImages) and self.images.resident is None:
            arrays.append(self.images.pixels.read(indices))
        boundaries = [0, *(np.flatnonzero(np.diff(domains)) + 1).tolist(), len(indices)]
        return HostBatch(tuple(arrays), tuple(starmap(slice, pairwise(boundaries))))

    def _upload_batch(self, batch: HostBatch) -> Batch:
        tensors = (upload(array, self.images.device) for array in batch.arrays)
        return self.build_batch(batch.spans, *tensors)


def compute_batch_size(
    settings: Train, domain_count: int, images_per_domain: int | None = None
) -> int:
    """Return the number of images in a batch. `images_per_domain` overrides the settings."""
    if images_per_domain is None and not settings.batch_per_domain:
        return settings.batch_size
    return (images_per_domain or settings.batch_size) * min(domain_count, _MAX_DOMAINS_PER_BATCH)


def build_training_set(
    inputs: DeviceInputs,
    classes: np.ndarray,
    domains: np.ndarray,
    settings: Train,
    seed: int,
    images_per_domain: int | None = None,
) -> TrainingSet:
    """Return stage 2's training set, whose batches have equally many images of each domain."""
    domain_count = int(domains.max()) + 1
    size = compute_batch_size(settings, domain_count, images_per_domain)
    sampler = Sampler(domains, classes, size, seed, domain_count if settings.class_subsets else 0)
    return TrainingSet(inputs, classes, domains, sampler, settings.augment)
