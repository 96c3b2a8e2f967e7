"""Inference with a saved model. It runs in fp32, so that all machines and exports agree."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from redomain.artifacts.hashing import hash_file
from redomain.batching.augment import Padding, resize_images
from redomain.batching.transfer import upload
from redomain.config.settings import Compute, resolve_settings
from redomain.data.decode import UnreadableError, decode_file, raise_if_unreadable
from redomain.data.image_cache import CachedImages, get_cached_side
from redomain.data.intensity import is_flat
from redomain.data.preprocessing import DecodedImage, Preprocessing
from redomain.engine import devices, frozen_backbone, model_io
from redomain.engine.calibration import compute_logits_and_embeddings
from redomain.engine.feature_cache import FeatureCache
from redomain.engine.gpu_memory import Workload
from redomain.engine.objective import Objective
from redomain.engine.validation import evaluation_mode, iterate_scoring_batches
from redomain.nn.onednn import convert_linear_layers
from redomain.utils.progress import log_warning, track_batches

# Maps image indices to the subset of them to run, and its pixels in the format of the cache.
ReadBatch = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


class Inference(NamedTuple):
    """A model's outputs, with one row per image."""

    # `prediction`, `confidence`, `ood_score` and `is_ood`. The last two are missing values if the
    # model has no calibration.
    predictions: pd.DataFrame
    probabilities: np.ndarray  # [image, class], in the order of the header's `classes`
    embeddings: np.ndarray  # [image, feature]; a frozen backbone's are from before its adapter


@contextmanager
def open_predictor(file: Path, compute: Compute) -> Iterator[Predictor]:
    """Yield the model in `file`. It reserves a device only when it first runs its backbone."""
    with ExitStack() as stack:

        def acquire_device() -> torch.device:
            workload = Workload(predictor.header["train"]["backbone"], predictor.size)
            return stack.enter_context(devices.acquire_device(compute, workload))

        predictor = Predictor(file, acquire_device)
        yield predictor


class Predictor:
    """Classifies images with the model in `file`, on `device` or on the device that it returns.

    Each method batches images by their `domains`, because MTL and ARM predict from a whole batch.
    With `snapshot_step`, it uses the weights of that step instead of the selected ones.
    """

    def __init__(
        self,
        file: Path,
        device: torch.device | Callable[[], torch.device],
        snapshot_step: int | None = None,
    ) -> None:
        self._load_model = partial(model_io.load_model, file, snapshot_step=snapshot_step)
        self.file, self.header, self._device = file, model_io.read_header(file), device
        self.size: int = self.header["train"]["image_size"]
        self.side = get_cached_side(self.size)
        self.preprocessing = Preprocessing.from_header(self.header)
        self.calibration = self.header.get("calibration")
        self._novelty_scorer = model_io.load_novelty_scorer(file)

    @cached_property
    def device(self) -> torch.device:
        """The device of the backbone."""
        return self._device() if callable(self._device) else self._device

    @cached_property
    def network(self) -> Objective:
        """The model, which takes images."""
        network = self._load_model(self.device)
        if self.device.type == "cpu":
            convert_linear_layers(network.backbone)
        return network

    @cached_property
    def _feature_cache(self) -> FeatureCache | None:
        if not (source := frozen_backbone.locate_source(self.file, self.header)):
            return None
        settings = resolve_settings({"train.precision": self.header["train"]["precision"]})
        return FeatureCache(source, settings)

    def classify(
        self, read_batch: ReadBatch, domains: np.ndarray, is_padded: np.ndarray | None = None
    ) -> pd.DataFrame:
        """Return `Inference.predictions` by image index, without the unreadable images.

        Args:
            read_batch: Loads the pixels of a batch of image indices.
            domains: The domain of each image.
            is_padded: Whether each image is padded. `read_batch` may fill in its batch's entries.
        """
        outputs = self._run_on_pixels(read_batch, domains, is_padded)
        return self._collect_outputs(outputs, len(domains)).predictions

    def classify_cached(self, pixels: CachedImages, domains: np.ndarray) -> pd.DataFrame:
        """Return the predictions of `infer_cached`, without keeping its arrays in memory."""
        return self._collect_outputs(self._run_on_cached(pixels, domains), len(domains)).predictions

    def infer_cached(self, pixels: CachedImages, domains: np.ndarray) -> Inference:
        """Run the model on cached images. A frozen backbone reads and fills the feature cache."""
        return self._collect_outputs(self._run_on_cached(pixels, domains), len(domains), True)

    def infer_decoded(self, decode_image: Callable[[int], DecodedImage], count: int) -> Inference:
        """Run the model on `count` images of one domain, which `decode_image` returns by index."""
        is_padded, is_flat_image = np.zeros(count, bool), np.zeros(count, bool)

        def read_batch(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            images = list(map(decode_image, batch))
            pixels = list(map(self.preprocessing.render_pixels, images))
            is_padded[batch] = [image.is_native for image in images]
            is_flat_image[batch] = list(map(is_flat, pixels))
            return batch, np.array(pixels)

        outputs = self._run_on_pixels(read_batch, np.zeros(count), is_padded)
        inference = self._collect_outputs(outputs, count, True)
        self.preprocessing.warn_about_flat_images(int(is_flat_image.sum()))
        return inference

    def classify_files(
        self, root: Path, paths: list[str], domains: np.ndarray, skip: bool
    ) -> tuple[pd.DataFrame, dict[str, str]]:
        """Decode and classify the files at `paths`, which are relative to `root`.

        A frozen backbone reads the feature cache, but does not add to it.

        Returns:
            The predictions, as from `classify`, and the reason for each skipped path.

        Raises:
            RedomainError: A file is unreadable and `skip` is false, or no file is readable.
        """
        unreadable: dict[str, str] = {}
        content_keys = np.empty(len(paths), object)
        cached_keys: dict[int, str] = {}  # those in the feature cache, by image index
        is_padded, flat_paths, cache = np.zeros(len(paths), bool), [], self._feature_cache

        def decode_pixels(index: int) -> np.ndarray | None:
            file = root / paths[index]
            try:
                image = decode_file(file, self.side, self.preprocessing.native_size)
            except UnreadableError as error:
                unreadable[paths[index]] = str(error)
                return None
            pixels, is_padded[index] = self.preprocessing.render_pixels(image), image.is_native
            if is_flat(pixels):
                flat_paths.append(paths[index])
            if cache:
                content_keys[index] = self.preprocessing.get_content_key(
                    hash_file(file), image.is_native, image.statistics
                )
            return pixels

        def read_batch(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            decoded = zip(batch, pool.map(decode_pixels, batch), strict=True)
            readable = {index: pixels for index, pixels in decoded if pixels is not None}
            if unreadable and not skip:  # continue decoding only to list every unreadable file
                readable = {}
            for index in list(readable):
                if cache and cache.has_image(content_keys[index], self.side):
                    cached_keys[index] = content_keys[index]
                    del readable[index]
            return np.array(list(readable)), np.array(list(readable.values()))

        with ThreadPoolExecutor(min(8, joblib.cpu_count())) as pool:
            outputs = self._run_on_pixels(read_batch, domains, is_padded)
            if cache:
                outputs = self._merge_cached_features(outputs, cached_keys, cache, domains)
            predictions = self._collect_outputs(outputs, len(paths)).predictions
        unreadable = dict(sorted(unreadable.items()))
        if not skip or predictions.empty:
            raise_if_unreadable(root, unreadable)
        for path, reason in unreadable.items():
            log_warning(f"Skipped {path} ({reason})")
        self.preprocessing.warn_about_flat_images(len(flat_paths), flat_paths)
        return predictions, unreadable

    def _merge_cached_features(
        self,
        computed: Iterator[_BatchOutput],
        cached_keys: dict[int, str],
        cache: FeatureCache,
        domains: np.ndarray,
    ) -> Iterator[_BatchOutput]:
        """Run the head on the embeddings of `computed`, and on those of `cached_keys`.

        `cached_keys` is complete only once `computed` is exhausted.
        """
        features = torch.empty(len(domains), self.header["frozen_backbone"]["width"])
        is_available = np.zeros(len(domains), bool)
        for indices, _, embeddings in computed:
            features[indices], is_available[indices] = embeddings, True
        if cached_indices := list(cached_keys):
            features[cached_indices] = cache.read_embeddings([*cached_keys.values()], self.side)
            is_available[cached_indices] = True
        return self._run_head(features, domains, is_available)

    def _run_on_cached(self, pixels: CachedImages, domains: np.ndarray) -> Iterator[_BatchOutput]:
        pixels = pixels.with_preprocessing(self.preprocessing)
        self.preprocessing.warn_about_flat_images(pixels.count_flat_images())
        if not len(pixels) or not (cache := self._feature_cache):
            return self._run_on_pixels(
                lambda batch: (batch, pixels.read(batch)), domains, pixels.is_padded
            )
        if not all(cache.has_image(key, pixels.side) for key in pixels.content_keys):
            cache.device = self.device
        return self._run_head(cache.load_embeddings(pixels), domains, np.ones(len(pixels), bool))

    def _run_head(
        self, features: Tensor, domains: np.ndarray, is_available: np.ndarray
    ) -> Iterator[_BatchOutput]:
        head = self._load_model(torch.device("cpu"), takes_features=True)
        for batch in iterate_scoring_batches(domains):
            if len(indices := batch[is_available[batch]]):
                yield _run_network(head, indices, features[indices])

    def _run_on_pixels(
        self, read_batch: ReadBatch, domains: np.ndarray, is_padded: np.ndarray | None
    ) -> Iterator[_BatchOutput]:
        for batch in track_batches("Classifying", list(iterate_scoring_batches(domains))):
            indices, pixels = read_batch(batch)
            if not len(indices):
                continue
            padding = None
            if is_padded is not None and is_padded[indices].any():
                padding = Padding(upload(is_padded[indices], self.device), self.size)
            images = resize_images(upload(pixels, self.device), self.size, padding)
            yield _run_network(self.network, indices, images)

    def _collect_outputs(
        self, outputs: Iterator[_BatchOutput], count: int, keeps_arrays: bool = False
    ) -> Inference:
        """Gather `outputs` in index order. The arrays are empty unless `keeps_arrays` is set."""
        class_indices, confidence = np.full(count, -1), np.zeros(count)
        scores, kept = np.full(count, np.nan), []
        temperature = self.calibration["temperature"] if self.calibration else 1.0
        for indices, logits, embeddings in outputs:
            probabilities = (logits / temperature).softmax(1)
            confidence[indices] = probabilities.amax(1).numpy()
            class_indices[indices] = logits.argmax(1).numpy()
            if self._novelty_scorer:
                scores[indices] = self._novelty_scorer(embeddings).numpy()
            if keeps_arrays:
                kept.append((indices, probabilities.numpy(), embeddings.numpy()))
        is_ood = scores > self.calibration["ood_threshold"] if self.calibration else [None] * count
        predictions = pd.DataFrame(
            {
                "prediction": np.array(self.header["classes"], object)[class_indices],
                "confidence": confidence,
                "ood_score": scores,
                "is_ood": pd.array(is_ood, "boolean"),
            }
        )[class_indices >= 0]
        if not kept:
            return Inference(predictions, np.empty((0, 0)), np.empty((0, 0)))
        all_indices, *arrays = map(np.concatenate, zip(*kept, strict=True))
        return Inference(predictions, *(array[all_indices.argsort()] for array in arrays))


class _BatchOutput(NamedTuple):
    indices: np.ndarray
    logits: Tensor  # on the CPU, like `embeddings`
    embeddings: Tensor


def _run_network(network: Objective, indices: np.ndarray, inputs: Tensor) -> _BatchOutput:
    # With TF32 rounding, GPU predictions would differ from CPU predictions.
    with evaluation_mode(network), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        logits, embeddings = compute_logits_and_embeddings(network, inputs)
    return _BatchOutput(indices, logits.cpu(), embeddings.cpu())
