"""Opens image files with Pillow, under redomain's limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

from redomain.data.limits import MAX_PIXEL_COUNT

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")  # as in Pillow
MAX_PNG_METADATA_BYTES = 64 * 2**20  # per decompressed chunk, such as a colour profile


class _PillowLimits:
    """Sets Pillow's limits while any thread is in this context, and then restores them.

    Pillow has them only as module attributes. Its defaults reject current cameras' images, and
    colour profiles over 1 MB.
    """

    def __init__(self) -> None:
        self._lock, self._entry_count = Lock(), 0

    def __enter__(self) -> None:
        from PIL import Image, PngImagePlugin
        from pillow_heif import register_heif_opener

        with self._lock:
            if "HEIF" not in Image.OPEN:
                register_heif_opener()
            if not self._entry_count:
                self._previous_limits = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
                Image.MAX_IMAGE_PIXELS = MAX_PIXEL_COUNT
                PngImagePlugin.MAX_TEXT_CHUNK = MAX_PNG_METADATA_BYTES
            self._entry_count += 1

    def __exit__(self, *exception_info: object) -> None:
        from PIL import Image, PngImagePlugin

        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = self._previous_limits


_PILLOW_LIMITS = _PillowLimits()


@contextmanager
def open_image(file: Path | str) -> Iterator[ImageFile]:
    """Open `file` in one of `IMAGE_FORMATS`, without decoding it. Raises as `Image.open` does."""
    from PIL import Image  # planning imports Pillow only for a file with an unknown extension

    with _PILLOW_LIMITS, Image.open(file, formats=IMAGE_FORMATS) as image:
        yield image
