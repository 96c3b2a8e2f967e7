"""Compare the batched augmentation with torchvision's."""

from itertools import permutations

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms
from torchvision.transforms import functional as tv

from redomain.batching import augment
from redomain.config.settings import Augment
from redomain.data.decode import decode_image
from redomain.data.image_cache import get_cached_side


@pytest.fixture
def photo(tmp_path):
    """Path of a smooth, multicoloured, non-square image."""
    coarse = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(coarse).resize((150, 100), Image.Resampling.BICUBIC).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def make_cached_batch(photo, size, copy_count):
    pixels, original_size = decode_image(photo, get_cached_side(size))
    return torch.tensor(pixels).repeat(copy_count, 1, 1, 1), np.tile(original_size, (copy_count, 1))


@pytest.mark.parametrize("size", [(227, 227), (640, 480), (300, 500), (900, 200)])
def test_crop_distribution_matches_torchvision(size):
    torch.manual_seed(0)
    image, draw_crop = Image.new("L", size), transforms.RandomResizedCrop.get_params
    expected = np.array([draw_crop(image, (0.7, 1), (3 / 4, 4 / 3)) for _ in range(1500)])[
        :, [1, 0, 3, 2]
    ]
    actual = augment.draw_crops(np.tile(size, (1500, 1)), 0.7, np.random.default_rng(0))
    assert ks_2samp((actual * np.tile(size, 2)).round(), expected).pvalue.min() > 0.001


@pytest.mark.parametrize("flipped", [False, True])
def test_crop_matches_torchvision(photo, flipped):
    box = np.array([[30 / 150, 5 / 100, 110 / 150, 90 / 100]])
    box = torch.tensor(augment.flip_boxes(box, np.array([flipped]))).float()
    actual = augment.crop_images(make_cached_batch(photo, 64, 1)[0], box, 64)[0]
    expected = tv.to_tensor(tv.resized_crop(Image.open(photo), 5, 30, 90, 110, [64, 64]))
    assert (actual - (expected.flip(2) if flipped else expected)).abs().mean() < 0.004


def test_resize_matches_torchvision(photo):
    expected = tv.to_tensor(tv.resize(Image.open(photo), [64, 64]))
    assert (
        augment.resize_images(make_cached_batch(photo, 64, 1)[0], 64)[0] - expected
    ).abs().mean() < 0.004


def test_jitter_matches_torchvision_for_same_parameters():
    torch.manual_seed(0)
    images = torch.randint(0, 6, (60, 3, 12, 12)) / 5  # with grays and ties between channels
    amounts, order = augment.draw_jitter(60, 0.4, np.random.default_rng(0))
    order[:24] = list(permutations(range(4)))
    adjustments = [tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation, tv.adjust_hue]
    actual = augment.apply_jitter(
        images.clone(), torch.tensor(augment.encode_jitter(amounts, order))
    )
    for image, result, amount, sequence in zip(images, actual, amounts, order, strict=True):
        for index in sequence:
            image = adjustments[index](image, float(amount[index]))
        torch.testing.assert_close(result, image, atol=5e-4, rtol=0)


def test_augmentation_distribution_matches_torchvision_within_batch(photo):
    def compute_statistics(images):
        images = images.permute(0, 2, 3, 1)
        chroma = (images.amax(3) - images.amin(3)).mean((1, 2))
        left_right_difference = images[:, :, :16].mean((1, 2, 3)) - images[:, :, 16:].mean(
            (1, 2, 3)
        )
        return torch.column_stack(
            [images.mean((1, 2)), images.std((1, 2)), chroma, left_right_difference]
        )

    torch.manual_seed(0)
    reference = transforms.Compose(
        [
            transforms.RandomResizedCrop(32, (0.7, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ColorJitter(0.3, 0.3, 0.3, 0.3),
            transforms.RandomGrayscale(0.1),
            transforms.ToTensor(),
        ]
    )
    expected = torch.stack([reference(Image.open(photo)) for _ in range(600)])
    pixels, sizes = make_cached_batch(photo, 32, 600)
    parameters = augment.draw_parameters(sizes, Augment(), np.random.default_rng(0))
    actual = augment.augment_images(pixels, torch.tensor(parameters), 32)
    assert ks_2samp(compute_statistics(actual), compute_statistics(expected)).pvalue.min() > 0.001
    assert (compute_statistics(actual)[:, 6] < 1e-6).float().mean() == pytest.approx(0.1, abs=0.04)
