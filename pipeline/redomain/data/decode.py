"""Image decoding, shared by training and prediction."""

import errno
import sys
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from redomain.data.image_files import MAX_PNG_METADATA_BYTES, open_image
from redomain.data.intensity import convert_by_default, measure_intensities
from redomain.data.limits import MAX_PIXEL_COUNT
from redomain.data.preprocessing import DecodedImage, Preprocessing, Size, resize_image
from redomain.errors import RedomainError

# Pillow keeps the high byte of 16-bit colour. The opposite byte order yields the low byte.
_LOW_BYTE_RAW_MODES = {
    f"{channels};16{order}": f"{channels};16{opposite_order}"
    for channels in ("RGB", "RGBA", "RGBX")
    for order, opposite_order in ("BL", "LB", "NB" if sys.byteorder == "little" else "NL")
}
_TRANSPOSITION_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableError(Exception):
    """An image file cannot be decoded. The message is a short reason."""


def decode_image(file: Path, side: int) -> tuple[np.ndarray, Size]:
    """Decode `file` like `decode_file`, with an intensity range chosen from this image alone.

    Returns:
        uint8 RGB pixels [`side`, `side`, 3], and the original (width, height).
    """
    image = decode_file(file, side)
    return Preprocessing(intensity_ranges={}).render_pixels(image), image.size


def decode_file(file: Path, side: int, native_size: int | None = None) -> DecodedImage:
    """Decode `file`, apply its EXIF orientation, and resize it without keeping the aspect ratio.

    Args:
        side: The width and height of the result.
        native_size: The training size, at most `side`. An image of this size is kept losslessly.

    Raises:
        UnreadableError: The file cannot be opened, is corrupt, has an unknown format, or exceeds
            `MAX_PIXEL_COUNT`.
        RedomainError: The process ran out of memory or file handles.
    """
    try:
        return _read_file(file, side, native_size)
    except UnreadableError:
        raise
    except UnidentifiedImageError:
        raise UnreadableError("not in a known image format") from None
    except Image.DecompressionBombError:
        raise UnreadableError(f"over the limit of {MAX_PIXEL_COUNT // 10**6} megapixels") from None
    except Exception as error:  # Pillow raises many unrelated types for corrupt files
        if _is_resource_error(error):  # the file may be valid: do not record it as unreadable
            raise RedomainError(
                f"Out of memory or file handles while decoding {file} ({error!r}). "
                "Give the job more memory, or reduce that image's size."
            ) from None
        if "MAX_TEXT" in str(error):  # the names of Pillow's PNG limits
            raise UnreadableError(
                f"over the limit of {MAX_PNG_METADATA_BYTES // 2**20} MB of PNG metadata"
            ) from None
        raise UnreadableError(getattr(error, "strerror", None) or "damaged") from None


def _is_resource_error(error: Exception) -> bool:
    return (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) in (errno.ENOMEM, errno.EMFILE, errno.ENFILE)
        or (not getattr(error, "errno", None) and "memory" in str(error).lower())  # Pillow's codecs
    )


def _read_file(file: Path, side: int, native_size: int | None) -> DecodedImage:
    image, size, has_low_bytes = _load_upright(file, side)
    values = None
    if has_low_bytes:
        low_bytes = _load_upright(file, side, reads_low_bytes=True)[0]
        values = np.asarray(image).astype(np.uint16) << 8 | np.asarray(low_bytes)
    return _build_decoded_image(image, values, size, side, native_size)


def decode_pil_image(image: Image.Image, side: int, native_size: int | None) -> DecodedImage:
    """Convert `image` as `decode_file` does, except that a large JPEG is read at full scale."""
    upright = _apply_orientation(image)
    return _build_decoded_image(upright, None, upright.size, side, native_size)


def decode_array(values: np.ndarray, side: int, native_size: int | None) -> DecodedImage:
    """Convert [y, x, channel] `values` as `decode_file` converts a file with these samples.

    They are uint8, uint16, int32 or float32, with 1, 3 or 4 channels.
    """
    is_8_bit = values.dtype == np.uint8
    pixels = values if is_8_bit else convert_by_default(values)
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return _build_decoded_image(image, None if is_8_bit else values, image.size, side, native_size)


def _build_decoded_image(
    image: Image.Image, values: np.ndarray | None, size: Size, side: int, native_size: int | None
) -> DecodedImage:
    """Resize the upright `image`, and the high-bit-depth `values` that it was reduced from."""
    is_native = size == (native_size, native_size)
    if image.mode.startswith(("I", "F")):
        # `convert` would clip 16-bit values to white, and floats in [0, 1] to black.
        values = np.asarray(image)
        image = Image.fromarray(convert_by_default(values))
    decoded = DecodedImage(resize_image(_convert_to_rgb(image), side, is_native), size, is_native)
    if values is None:
        return decoded
    values, statistics = measure_intensities(np.atleast_3d(values))
    channels = [
        resize_image(Image.fromarray(channel), side, is_native)
        for channel in np.unstack(values, axis=2)
    ]
    return decoded._replace(statistics=statistics, values=np.stack(channels, 2))


def _load_upright(
    file: Path, side: int, reads_low_bytes: bool = False
) -> tuple[Image.Image, Size, bool]:
    """Return the image, its original size, and whether the file has 16-bit colour."""
    with open_image(file) as image:
        short_side, long_side = sorted(image.size)
        if short_side * long_side > MAX_PIXEL_COUNT:  # Pillow only warns, up to twice its limit
            raise Image.DecompressionBombError
        image.draft("RGB", (2 * side, 2 * side))  # a large JPEG decodes faster at a lower scale
        has_low_bytes = _select_colour_bytes(image, reads_low_bytes)
        upright = _apply_orientation(image)
    size = (long_side, short_side) if upright.width > upright.height else (short_side, long_side)
    return upright, size, has_low_bytes


def _apply_orientation(image: Image.Image) -> Image.Image:
    image.load()
    # Avoid exif_transpose: it rewrites the other tags, and fails if one has the wrong type.
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    transposition = _TRANSPOSITION_BY_EXIF_ORIENTATION.get(orientation)
    return image if transposition is None else image.transpose(transposition)


def _select_colour_bytes(image: ImageFile.ImageFile, reads_low_bytes: bool) -> bool:
    """Make 16-bit colour load its low bytes if `reads_low_bytes`. Return whether `image` can."""
    tiff_tags = getattr(image, "tag_v2", {})
    if tiff_tags.get(ExifTags.Base.PlanarConfiguration) == 2 and image.mode.startswith("RGB"):
        if 16 in tiff_tags[ExifTags.Base.BitsPerSample] and image.tile[0].codec_name == "raw":
            # Pillow reads these planes as 8-bit samples, which yields noise.
            raise UnreadableError("uncompressed 16-bit colour planes: save it interleaved")
        return False  # libtiff's planes ignore the raw mode
    has_low_bytes = False
    for index, tile in enumerate(image.tile):
        raw_mode, *arguments = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if low_byte_mode := _LOW_BYTE_RAW_MODES.get(str(raw_mode)):
            has_low_bytes = True
            if reads_low_bytes:
                image.tile[index] = tile._replace(args=(low_byte_mode, *arguments))
    return has_low_bytes


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        rgba_image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", rgba_image.size, "white")
        image.paste(rgba_image, mask=rgba_image)
    return image if image.mode == "RGB" else image.convert("RGB")


def raise_if_unreadable(root: Path, reasons: dict[str, str]) -> None:
    """Raise a `RedomainError` that lists every path in `reasons`, unless it is empty."""
    if reasons:
        raise RedomainError(
            f"{len(reasons):,} of the images in {root} cannot be read. Repair or remove them, or "
            "skip them with --skip-unreadable (the setting skip_unreadable): "
            + ", ".join(f"{path} ({reason})" for path, reason in reasons.items())
        )
