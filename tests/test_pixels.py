"""Intensity ranges, image formats, and images that are already at the training size."""

import json
import re
import shutil
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pillow_heif
import pytest
import torch
from PIL import Image, ImageOps, PngImagePlugin

import redomain
from helpers import REPOSITORY, TINY_SETTINGS, have_equal_weights, make_images
from redomain import RedomainError
from redomain.artifacts import parquet
from redomain.batching import augment
from redomain.batching.batches import DeviceImages
from redomain.config.settings import Augment
from redomain.data import image_files
from redomain.data.decode import UnreadableError, decode_file, decode_image
from redomain.data.image_cache import get_cached_side, open_cached_images
from redomain.data.preprocessing import Preprocessing
from redomain.engine import model_io
from redomain.engine.predictor import Predictor
from redomain.steps import export

CPU = torch.device("cpu")
RELEASED_DIRECTORY = Path(__file__).with_name("format_version_1")
SETTINGS = TINY_SETTINGS | {"train.steps": 2, "train.validate_every": 1}
GRADIENT = np.linspace(0, 255, 40 * 40).reshape(40, 40).round()


def prepare_arrays(directory, arrays, image_size=24):
    """Save `arrays` as TIFF files, and return their cached images in the same order."""
    paths = [f"{'ab'[index % 2]}/{index}.tif" for index in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        (directory / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(directory / "data" / path)
    redomain.prepare(directory / "data", directory / "cache", {"train.image_size": image_size})
    return open_cached_images(directory / "cache", pd.Series(paths))


def read_all(images):
    return images.read(np.arange(len(images))).astype(int)


def resize_naively(values, side=28):
    image = Image.fromarray(values.astype(np.uint8)).convert("RGB")
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC))


def convert_to_uint16(directory, bit_count):
    for file in directory.rglob("*.png"):
        values = np.asarray(Image.open(file).convert("L"), np.uint16)
        Image.fromarray(values << (bit_count - 8)).save(file)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "outlier"),
    [
        *((np.uint16, 0, 2**bit_count - 1, 65535) for bit_count in (8, 10, 12, 14)),
        (np.uint16, 29000, 30000, 0),
        (np.int32, -1024, 3000, -32768),
        *((np.float32, 0, 1, outlier) for outlier in (1.01, 300, np.nan, np.inf, -3.4e38)),
        (np.float32, 0, 255, 256),
        (np.float32, 0, 4095, np.nan),
        (np.float32, -2.5, 2.5, np.nan),
    ],
)
def test_images_share_one_range_despite_outlier(tmp_path, dtype, low, high, outlier):
    originals = [GRADIENT, GRADIENT.T // 3]
    arrays = [(low + values / 255 * (high - low)).astype(dtype) for values in originals]
    arrays[1][0, 0] = outlier
    images = prepare_arrays(tmp_path, arrays)
    for actual in (read_all(images), np.load(images.file).astype(int)):
        errors = abs(actual - [resize_naively(values) for values in originals])
        assert errors[:, 3:].max() <= 2


def test_full_range_uint16_is_its_high_byte(tmp_path):
    arrays = [(GRADIENT * 256.5).astype(np.uint16), (GRADIENT * 30).astype(np.uint16)]
    images = prepare_arrays(tmp_path, arrays).fit_preprocessing(np.ones(2, bool))
    assert (read_all(images) == [resize_naively(array >> 8) for array in arrays]).all()
    assert (images.content_keys == images.hashes).all()


def test_content_keys_change_exactly_when_pixels_do(tmp_path):
    arrays = [GRADIENT.astype(np.uint16) * factor for factor in (4, 16)]
    arrays += [GRADIENT.astype(np.uint8), GRADIENT[:24, :24].astype(np.uint8)]
    images = prepare_arrays(tmp_path, arrays)
    variants = [images, images.with_preprocessing(Preprocessing())]
    variants += [images.fit_preprocessing(mask) for mask in np.eye(4, dtype=bool)]
    pairs = {
        (key, pixels.tobytes())
        for variant in variants
        for subset in [variant.select(np.array([3, 0, 2]))]
        for key, pixels in zip(subset.content_keys, read_all(subset), strict=True)
    }
    assert len(pairs) == len(dict(pairs)) == len({pixels for _, pixels in pairs}) == 6


@pytest.mark.parametrize("channel_count", [3, 4])
def test_16_bit_colour_png_keeps_its_low_bits(tmp_path, channel_count):
    colours = np.stack([GRADIENT, GRADIENT.T, 255 - GRADIENT], 2)
    values = np.dstack([colours * 4, np.full((40, 40), 65535)])[..., :channel_count].astype(">u2")
    chunks = [
        b"IHDR" + struct.pack(">IIBB3x", 40, 40, 16, {3: 2, 4: 6}[channel_count]),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)),
        b"IEND",
    ]
    (tmp_path / "a.png").write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + b"".join(
            struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
            for chunk in chunks
        )
    )
    assert abs(decode_image(tmp_path / "a.png", 40)[0] - colours).max() <= 1


def test_flat_images_are_recorded(tmp_path):
    arrays = [GRADIENT.astype(np.uint16) * factor for factor in (257, 4)]
    arrays += [np.full((9, 9), np.nan, np.float32), np.full((9, 9, 3), (200, 0, 90), np.uint8)]
    images = prepare_arrays(tmp_path, arrays)
    header = parquet.read_header(images.file.with_name("samples.parquet"), "samples")
    assert header["flat"] == ["a/2.tif", "b/1.tif", "b/3.tif"]


@pytest.fixture(scope="module")
def uint16_directory(tmp_path_factory):
    """`data` with 10 used bits, its `split` with the target red, and a `model` trained on that."""
    directory = tmp_path_factory.mktemp("uint16")
    convert_to_uint16(make_images(directory / "data", per_class=5), 10)
    split = redomain.split(directory / "data", directory / "split.parquet", "red")
    redomain.train(directory / "data", directory / "model", split, settings=SETTINGS)
    return directory


def test_target_and_validation_images_do_not_affect_range(uint16_directory, tmp_path):
    data = shutil.copytree(uint16_directory / "data", tmp_path / "data")
    rows = pd.read_parquet(uint16_directory / "split.parquet")
    for path in rows["path"][rows["role"] != "train"]:
        Image.fromarray(np.asarray(Image.open(data / path)) << 6).save(data / path)
    split = redomain.split(data, tmp_path / "split.parquet", "red")
    changed_rows, header = parquet.read_table(split, "split")
    parquet.write_table(split, "split", changed_rows.assign(role=rows["role"]), header)
    model = redomain.train(data, tmp_path / "model", split, settings=SETTINGS)
    assert model_io.read_header(model)["preprocessing"]["intensity_ranges"] == {"uint16": [0, 1023]}
    assert have_equal_weights(model, uint16_directory / "model")


@pytest.mark.parametrize("is_released_model", [False, True])
def test_cache_and_files_give_equal_predictions(uint16_directory, tmp_path, is_released_model):
    model = RELEASED_DIRECTORY / "model.safetensors"
    predictor = Predictor(model if is_released_model else uint16_directory / "model", CPU)
    size, rng = predictor.size, np.random.default_rng(0)
    arrays = [
        rng.integers(0, high, (side, side)).astype(dtype)
        for side in (size, 40)
        for high, dtype in [(256, np.uint8), (4096, np.uint16), (300, np.float32)]
    ]
    images = prepare_arrays(tmp_path, arrays, size)
    paths = [f"{'ab'[index % 2]}/{index}.tif" for index in range(6)]
    expected, _ = predictor.classify_files(tmp_path / "data", paths, np.zeros(6), False)
    pd.testing.assert_frame_equal(predictor.classify_cached(images, np.zeros(6)), expected)
    if is_released_model:
        actual = read_all(images.with_preprocessing(predictor.preprocessing))
        assert (actual[0] == resize_naively(arrays[0], images.side)).all()
        assert (actual[1] == resize_naively(arrays[1] >> 8, images.side)).all()


def test_predict_warns_about_flat_image(uint16_directory, tmp_path, capsys):
    Image.fromarray(GRADIENT.astype(np.uint16) + 2000).save(tmp_path / "bright.png")
    redomain.predict(uint16_directory / "model", tmp_path)
    assert re.search(r"flat.*bright.png.*uint16 values from 0 .* to 1023", capsys.readouterr().err)


def test_released_cache_is_rejected_for_model_with_range():
    directory = RELEASED_DIRECTORY / "prepared"
    images = open_cached_images(directory, pd.read_parquet(directory / "samples.parquet")["path"])
    with pytest.raises(RedomainError, match="redomain prepare"):
        images.with_preprocessing(Preprocessing({"uint16": (0, 1023)}, 16))


def test_native_image_is_unchanged_unless_cropped(tmp_path):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(0, 256, (side, side, 3), np.uint8) for side in (32, 50)]
    cached = prepare_arrays(tmp_path, arrays, 32).fit_preprocessing(np.ones(2, bool))
    images, indices = DeviceImages(cached, 32, CPU), np.array([1, 0])
    native, resampled = (
        torch.tensor(array)[None] for array in (arrays[0], resize_naively(arrays[1], 37))
    )
    assert torch.equal(images.load_plain(indices)[1], native[0].permute(2, 0, 1) / 255)
    assert torch.equal(images.load_plain(indices)[:1], augment.resize_images(resampled, 32))
    for crop_scale in (1, 0.5):
        settings = Augment(crop_scale=crop_scale, flip=True, jitter=0, grayscale=0)
        actual = images.load_augmented(indices, settings, np.random.default_rng(2))
        parameters = torch.tensor(
            augment.draw_parameters(cached.sizes[indices], settings, np.random.default_rng(2))
        )
        for index, pixels in enumerate([resampled, native]):
            expected = augment.augment_images(pixels, parameters[[index]], 32)[0]
            torch.testing.assert_close(actual[index], expected, atol=1e-4, rtol=0)


def test_native_pixels_are_recovered_at_every_size(tmp_path):
    for size in [*range(8, 70), 112, 224, 227, 299, 384, 518]:
        values = np.random.default_rng(size).integers(0, 256, (size, size, 3), np.uint8)
        Image.fromarray(values).save(tmp_path / "a.bmp")
        image = decode_file(tmp_path / "a.bmp", get_cached_side(size), size)
        assert (Preprocessing({}, size).render_pixels(image)[:size, :size] == values).all(), size


@pytest.mark.parametrize(("side", "image_format"), [(24, "JPEG"), (227, "JPEG"), (40, "TIFF")])
def test_tutorial_preprocessing_matches_predict(
    uint16_directory, tmp_path, monkeypatch, side, image_format
):
    predictor = Predictor(uint16_directory / "model", CPU)
    config = export._build_config(predictor.header, predictor.network)
    monkeypatch.chdir(tmp_path)
    Path("exported").mkdir()
    Path("exported/config.json").write_text(json.dumps(config))
    values = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    values = values if image_format == "JPEG" else values[..., 0].astype(np.uint16) * 4
    Image.fromarray(values).save("photo.jpg", image_format)
    inputs, namespace = [], {}
    predictor.network.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    predictor.classify_files(tmp_path, ["photo.jpg"], np.zeros(1), False)
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    exec(re.search(r"```python\n(import json.*?)```", page, re.S)[1], namespace)
    mean, std = (np.array(config["preprocessing"][key])[:, None, None] for key in ("mean", "std"))
    errors = 255 * abs(namespace["batch"] * std + mean - inputs[0].numpy())
    assert errors.max() < (1.01 if image_format == "JPEG" else 3)


def test_heic_is_decoded_upright(images, tmp_path):
    original, exif = Image.open(images / "red/bar/0.png").convert("L").convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    original.info["exif"] = exif.tobytes()
    pillow_heif.register_heif_opener()
    original.save(tmp_path / "a.heic", quality=-1)
    pixels, size = decode_image(tmp_path / "a.heic", 28)
    expected = resize_naively(np.asarray(ImageOps.exif_transpose(original)))
    assert size == (32, 40) and abs(pixels.astype(int) - expected).max() <= 2


def test_large_png_profile_is_read_up_to_named_limit(tmp_path, monkeypatch):
    Image.new("RGB", (9, 9), "red").save(tmp_path / "a.png", icc_profile=bytes(3 * 2**20))
    assert (decode_image(tmp_path / "a.png", 4)[0] == (255, 0, 0)).all()
    monkeypatch.setattr(image_files, "MAX_PNG_METADATA_BYTES", 2 * 2**20)
    with pytest.raises(UnreadableError, match="MB of PNG metadata"):
        decode_image(tmp_path / "a.png", 4)


def test_concurrent_decoding_restores_pillow_limits(images, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 20)
    with ThreadPoolExecutor(8) as pool:
        sizes = {size for _, size in pool.map(decode_image, images.rglob("*.png"), [8] * 90)}
    assert (sizes, Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK) == ({(40, 32)}, 10, 20)


def test_uncompressed_16_bit_colour_planes_are_rejected(tmp_path):
    Image.new("RGB", (4, 4)).save(file := tmp_path / "a.tif")
    interleaved_tag, planar_tag = (struct.pack("<HHII", 284, 3, 1, value) for value in (1, 2))
    content = file.read_bytes().replace(interleaved_tag, planar_tag)
    file.write_bytes(content.replace(b"\x08\0" * 3, b"\x10\0" * 3))  # bits per sample
    with pytest.raises(UnreadableError, match="save it interleaved"):
        decode_image(file, 4)
