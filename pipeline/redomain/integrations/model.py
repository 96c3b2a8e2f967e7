"""A saved model as a reusable Python object."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from redomain.config.settings import Overrides, resolve_settings
from redomain.data.decode import UnreadableError, decode_array, decode_file, decode_pil_image
from redomain.data.intensity import convert_by_default
from redomain.data.preprocessing import DecodedImage
from redomain.engine.predictor import Inference, Predictor, open_predictor
from redomain.errors import RedomainError
from redomain.utils.filesystem import PathLike

type ImageInput = PathLike | Image.Image | np.ndarray

_EXPECTED_IMAGE = "a file's path, a PIL image or a NumPy array"


class Model:
    """A model in memory, from `load_model`.

    Its methods take one image or an iterable of them. An image is a file's path, a PIL image, or an
    RGB, RGBA or gray array [height, width] or [height, width, channel]. They raise RedomainError
    for any other value, and for an unreadable image.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    def __repr__(self) -> str:
        header = self._predictor.header
        return (
            f"<redomain model: {header['method']} on {header['train']['backbone']}, "
            f"{len(self.classes):,} classes>"
        )

    @property
    def classes(self) -> list[str]:
        """The class names."""
        return list(self._predictor.header["classes"])

    def predict(self, images: ImageInput | Iterable[ImageInput]) -> pd.DataFrame:
        """Return `prediction`, `confidence`, `ood_score` and `is_ood`, with a row per image.

        The index is that of `images`, if it is a Series.
        """
        return _copy_index(self._run_inference(images).predictions, images)

    def predict_proba(self, images: ImageInput | Iterable[ImageInput]) -> pd.DataFrame:
        """Return calibrated probabilities, with a row per image and a column per class."""
        probabilities = self._run_inference(images).probabilities
        return _copy_index(pd.DataFrame(probabilities, columns=self.classes), images)

    def embed(self, images: ImageInput | Iterable[ImageInput]) -> np.ndarray:
        """Return the backbone's float32 output, [image, feature]."""
        return self._run_inference(images).embeddings

    def _run_inference(self, images: ImageInput | Iterable[ImageInput]) -> Inference:
        inputs = _list_images(images)

        def decode_image(index: int) -> DecodedImage:
            image = inputs[index]
            try:
                return self._decode_image(image)
            except (UnreadableError, OSError, ValueError) as error:
                name = image if isinstance(image, str | os.PathLike) else f"images[{index}]"
                raise RedomainError(f"Cannot read {name}: {error}.") from None

        return self._predictor.infer_decoded(decode_image, len(inputs))

    def _decode_image(self, image: object) -> DecodedImage:
        preprocessing = self._predictor.preprocessing
        sizes = self._predictor.side, preprocessing.native_size
        if isinstance(image, str | os.PathLike):
            return decode_file(Path(image).expanduser(), *sizes)
        if isinstance(image, Image.Image):
            if not image.width or not image.height:
                raise UnreadableError(f"it has the size {image.size}")
            return decode_pil_image(image, *sizes)
        if isinstance(image, np.ndarray):
            return decode_array(_convert_array(image, preprocessing.intensity_ranges or ()), *sizes)
        raise UnreadableError(f"expected {_EXPECTED_IMAGE}, got {type(image).__name__}")


def load_model(path: PathLike, settings: Overrides | None = None) -> Model:
    """Load the model file `path` onto the device that the setting `compute.device` selects."""
    with open_predictor(Path(path).expanduser(), resolve_settings(settings).compute) as predictor:
        predictor.network  # noqa: B018 (loaded while the device is reserved)
    return Model(predictor)


def _list_images(images: object) -> list[object]:
    if isinstance(images, str | os.PathLike | Image.Image):
        return [images]
    if isinstance(images, np.ndarray) and images.ndim not in (1, 4):
        return [images]
    if isinstance(images, pd.DataFrame):
        raise RedomainError("images is a DataFrame. Pass its column of paths, as in rows['path'].")
    if isinstance(images, bytes | dict) or not isinstance(images, Iterable):
        raise RedomainError(
            f"images must be {_EXPECTED_IMAGE}, or a list of them, not {type(images).__name__}."
        )
    if not (inputs := list(images)):
        raise RedomainError("images is empty. Pass at least one image.")
    return inputs


def _convert_array(array: np.ndarray, trained_types: Iterable[str]) -> np.ndarray:
    """Return `array` as `decode_array` takes it.

    Args:
        trained_types: The high-bit-depth sample types for which the model has an intensity range.
    """
    values = array[..., None] if array.ndim == 2 else array
    if values.ndim != 3 or values.shape[2] not in (1, 3, 4) or not values.size:
        raise UnreadableError(
            f"expected the shape (height, width) or (height, width, channels) with 1, 3 or 4 "
            f"channels, got {array.shape}"
        )
    if values.dtype.kind not in "buif":
        raise UnreadableError(f"expected an array of real numbers, got {array.dtype}")
    if values.dtype.name in ("uint8", "uint16"):
        return values.astype(values.dtype.name)  # in native byte order
    values = values.astype(np.float32 if values.dtype.kind in "bf" else np.int32)
    if values.dtype.name in trained_types and values.shape[2] != 4:
        return values
    if not 0 <= values.min() <= values.max() <= 255:
        raise UnreadableError(
            f"expected {array.dtype} values from 0 to 1 or from 0 to 255, without normalisation, "
            f"got {values.min():g} to {values.max():g}"
        )
    return convert_by_default(values) if values.dtype.kind == "f" else values.astype(np.uint8)


def _copy_index(rows: pd.DataFrame, images: object) -> pd.DataFrame:
    return rows.set_axis(images.index) if isinstance(images, pd.Series) else rows
