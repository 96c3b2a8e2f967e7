"""Synthetic images, for benchmarks that are run without `--data`."""

from pathlib import Path

import numpy as np
from PIL import Image


def generate_photos(
    root: Path, image_count: int, domain_count: int = 3, image_size: int = 227
) -> Path:
    """Write distinct JPEGs with PACS's image size and class count under `root`, and return it."""
    rng = np.random.default_rng(0)
    for index in range(image_count):
        domain_index, class_index = index % domain_count, index // domain_count % 7
        file = root / f"domain{domain_index}" / f"class{class_index}" / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        thumbnail = Image.fromarray(rng.integers(0, 256, (24, 24, 3), np.uint8))
        thumbnail.resize((image_size, image_size), Image.Resampling.BILINEAR).save(file, quality=90)
    return root


def list_source_directories(root: Path) -> list[Path]:
    """Return the three domain directories that every implementation trains on."""
    return sorted(path for path in root.iterdir() if path.is_dir())[:3]
