"""Generates photo collections whose known domains differ in camera, lighting or background."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

Effect = Callable[[Image.Image, np.random.Generator], Image.Image]


def _build_pixel_effect(
    transform: Callable[[np.ndarray, np.random.Generator], np.ndarray],
) -> Effect:
    def apply_effect(image: Image.Image, rng: np.random.Generator) -> Image.Image:
        pixels = transform(np.asarray(image, float), rng)
        return Image.fromarray(pixels.clip(0, 255).round().astype(np.uint8))

    return apply_effect


def build_blur(radius: float) -> Effect:
    """Return a Gaussian blur whose `radius` varies by 20% per image."""
    return lambda image, rng: image.filter(ImageFilter.GaussianBlur(radius * rng.uniform(0.8, 1.2)))


def build_noise(standard_deviation: float) -> Effect:
    """Return additive Gaussian noise, with `standard_deviation` on the 0-255 scale."""
    return _build_pixel_effect(
        lambda pixels, rng: pixels + rng.normal(0, standard_deviation, pixels.shape)
    )


def build_colour_cast(*gains: float) -> Effect:
    """Return a colour cast whose RGB `gains` vary by 4% per image."""
    return _build_pixel_effect(lambda pixels, rng: pixels * gains * rng.uniform(0.96, 1.04, 3))


def build_gamma(power: float) -> Effect:
    """Return a gamma correction whose exponent `power` varies by 10% per image."""
    return _build_pixel_effect(
        lambda pixels, rng: 255 * (pixels / 255) ** (power * rng.uniform(0.9, 1.1))
    )


def build_saturation(factor: float) -> Effect:
    """Return an effect that scales the saturation by `factor`."""
    return lambda image, _: ImageEnhance.Color(image).enhance(factor)


def sharpen_image(image: Image.Image, _: np.random.Generator) -> Image.Image:
    """Apply an unsharp mask. This function is itself an `Effect`."""
    return image.filter(ImageFilter.UnsharpMask(2, 150, 0))


def build_jpeg(quality: int) -> Effect:
    """Return a JPEG round trip at `quality`."""

    def apply_effect(image: Image.Image, _: np.random.Generator) -> Image.Image:
        image.save(file := io.BytesIO(), "JPEG", quality=quality)
        return Image.open(file)

    return apply_effect


def build_background(colour: tuple[int, int, int], noise_deviation: float) -> Effect:
    """Return an effect that shrinks the image onto a noisy background of `colour`."""

    def apply_effect(image: Image.Image, rng: np.random.Generator) -> Image.Image:
        texture = (
            colour + rng.normal(0, noise_deviation, (12, 3, 1)) + rng.normal(0, noise_deviation, 3)
        )
        canvas = Image.fromarray(texture.clip(0, 255).astype(np.uint8)).resize(image.size)
        pasted_size = int(image.width * rng.uniform(0.6, 0.85))
        canvas.paste(
            image.resize((pasted_size, pasted_size)),
            tuple(rng.integers(0, image.width - pasted_size, 2)),
        )
        return canvas

    return apply_effect


# Per domain: its relative share of the images, and the effects applied to them.
COLLECTIONS: dict[str, list[tuple[float, list[Effect]]]] = {
    "blur, noise": [(1, []), (1, [build_blur(1.8)]), (1, [build_noise(16)])],
    "colour casts, unequal": [
        (5, []),
        (2, [build_colour_cast(1.15, 1, 0.7)]),
        (1, [build_colour_cast(0.75, 0.95, 1.2)]),
    ],
    "JPEG, darkness": [
        (1, []),
        (1, [build_jpeg(8)]),
        (1, [build_gamma(1.5), build_colour_cast(0.6, 0.6, 0.6)]),
    ],
    "cameras, missing classes": [
        (3, [build_blur(1), build_colour_cast(1.08, 1, 0.88)]),
        (2, [build_gamma(1.4), build_noise(8), build_jpeg(50)]),
        (2, [build_saturation(1.3), sharpen_image]),
    ],
    "backgrounds, 35 classes": [
        (6, [build_background((255, 255, 255), 0)]),
        (
            2,
            [
                build_background((170, 130, 90), 14),
                build_blur(0.9),
                build_gamma(0.75),
                build_noise(5),
            ],
        ),
        (1, [build_background((170, 130, 90), 14), build_gamma(1.3)]),
    ],
    "no domains": [(1, [])],
}
# Not used during the development of `style`.
HELD_OUT: dict[str, list[tuple[float, list[Effect]]]] = {
    "four faults": [
        (3, [build_blur(2.5)]),
        (2, [build_noise(25)]),
        (2, [build_jpeg(5)]),
        (1, [build_colour_cast(0.8, 1.15, 0.8)]),
    ],
    "two mild cameras": [
        (3, [build_saturation(0.7), build_blur(0.8)]),
        (1, [build_noise(6), build_gamma(0.8)]),
    ],
    "lighting, 35 classes, missing classes": [
        (2, [build_gamma(0.55), build_saturation(0.8)]),
        (2, [build_colour_cast(1.1, 0.85, 0.55)]),
        (1, [build_colour_cast(0.35, 0.4, 0.55), build_noise(7)]),
    ],
}


def generate_collection(photos: Path, name: str, root: Path) -> Path:
    """Write the collection `name` as domain/class/image under `root`, and return `root`.

    Each image of `photos`, a class/image directory, is assigned to one random domain.
    """
    rng, domains = np.random.default_rng(0), (COLLECTIONS | HELD_OUT)[name]
    class_directories = sorted(path for path in photos.iterdir() if path.is_dir())
    for class_index, directory in enumerate(class_directories):
        shares = np.array([share for share, _ in domains], float)
        if "missing classes" in name and class_index % 2:
            shares[class_index % len(domains)] = 0
        for image_index, file in enumerate(sorted(directory.iterdir())):
            domain = rng.choice(len(domains), p=shares / shares.sum())
            image = Image.open(file).convert("RGB")
            for effect in domains[domain][1]:
                image = effect(image, rng)
            class_name = (
                f"{directory.name}{image_index % 5}" if "35 classes" in name else directory.name
            )
            (root / str(domain) / class_name).mkdir(parents=True, exist_ok=True)
            image.save(root / str(domain) / class_name / f"{image_index}.jpg", quality=95)
    return root
