"""DataFrames as data and as tables, `load_model`, and argument types."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import redomain
from helpers import TINY_SETTINGS
from redomain import RedomainError
from redomain.commands.table import _parse_table
from redomain.data.dataset import Dataset
from redomain.data.frame_manifest import write_frame_manifest

MODEL_FILE = Path(__file__).with_name("format_version_1") / "model.safetensors"


@pytest.fixture(scope="module")
def model():
    return redomain.load_model(MODEL_FILE)


@pytest.fixture
def frame(images, monkeypatch):
    """The images as `Path` objects relative to the current directory, with a shuffled index."""
    monkeypatch.chdir(images)
    paths = sorted(Path().glob("*/*/*.png"))
    rows = pd.DataFrame([path.parts[:2] for path in paths], columns=["domain", "label"])
    return rows.assign(path=paths, label=rows["label"].astype("category")).sample(frac=1)


def test_frame_is_read_as_manifest_in_current_directory(frame, images, tmp_path, monkeypatch):
    frame["note"] = [1, "a", None] * 30
    manifests = [write_frame_manifest(rows) for rows in (frame, frame.set_index("path"))]
    monkeypatch.chdir(tmp_path)  # as a workflow job does
    for manifest in manifests:
        pd.testing.assert_frame_equal(Dataset(manifest).samples, Dataset(images).samples)
        assert set(Dataset(manifest).metadata["note"]) == {"1", "a", ""}


def test_public_functions_accept_frame(frame, tmp_path):
    fitted = redomain.fit(frame, tmp_path / "model", "erm", settings=TINY_SETTINGS)
    rows = redomain.predict(fitted, frame[["path"]])
    assert rows["path"].tolist() == list(map(str, frame["path"]))
    accuracy = 100 * (rows["prediction"].to_numpy() == frame["label"].to_numpy()).mean()
    assert redomain.evaluate(fitted, data=frame)["accuracy"] == pytest.approx(accuracy)
    actual = redomain.load_model(fitted).predict(frame["path"])
    pd.testing.assert_frame_equal(actual, rows.drop(columns="path").set_axis(frame.index))


def test_invalid_frames_are_rejected(frame):
    for rows, message in [
        (frame[:0], "lists no images"),
        (pd.DataFrame(), "no column"),
        (frame.assign(path="missing.png"), "DataFrame lists files that do not exist"),
        (frame.assign(image=[Image.new("L", (1, 1))] * 90), "column image holds a"),
        (frame[["path", "path"]], "column path more than once"),
    ]:
        with pytest.raises(RedomainError, match=message):
            redomain.evaluate(MODEL_FILE, rows)


def test_paths_pil_images_and_arrays_give_equal_outputs(model, images, tmp_path):
    file = images / "red/ring/0.png"
    array, exif = np.asarray(Image.open(file)), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(array)).save(tmp_path / "rotated.png", exif=exif)
    inputs = [file, str(file), Image.open(file), Image.open(tmp_path / "rotated.png")]
    inputs += [array, array / 255, array.astype(int), array.astype(np.uint16) * 257]
    inputs.append(np.dstack([array, np.full_like(array[..., 0], 255)]))
    expected = model.embed(file)
    np.testing.assert_allclose(model.embed(inputs), expected.repeat(9, 0), atol=1e-5)
    np.testing.assert_allclose(model.embed(array[None]), expected, atol=1e-5)
    gray = Image.open(file).convert("L")
    pd.testing.assert_frame_equal(model.predict(np.asarray(gray)), model.predict(gray))
    assert model.predict_proba(file).idxmax(axis=1)[0] == model.predict(file)["prediction"][0]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "not NoneType"),
        ([], "is empty"),
        ([3], r"images\[0\]: .*got int"),
        (pd.DataFrame(), "its column of paths"),
        ("missing.png", "missing.png: No such file"),
        (torch.zeros(1, 3, 8, 8), "got Tensor"),
        (np.zeros((3, 8, 8)), r"got \(3, 8, 8\)"),
        (np.full((8, 8, 3), -1.5), "without normalisation"),
        (np.full((8, 8), np.nan), "got nan"),
        (np.full((8, 8), "a"), "real numbers"),
    ],
)
def test_model_rejects_invalid_images(model, value, message):
    with pytest.raises(RedomainError, match=message):
        model.predict(value)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("fit", (["a.png"], "out"), "data must be a string or a Path or a DataFrame, not list"),
        ("fit", ("demo", None), "out must be"),
        ("fit", ("demo", "out", 3), "method must be a string, not int"),
        ("predict", (MODEL_FILE, np.zeros((8, 8))), "use load_model"),
        ("load_model", (MODEL_FILE, "cpu"), "settings must be a dictionary"),
        ("export", (3, "out"), "model must be"),
    ],
)
def test_wrong_argument_types_are_rejected(name, arguments, message):
    with pytest.raises(RedomainError, match=message):
        getattr(redomain, name)(*arguments)


def test_public_names_are_listed_and_picklable():
    assert set(dir(redomain)) == {*redomain.__all__, "__version__"}
    assert pickle.loads(pickle.dumps(redomain.predict)) is redomain.predict


def test_table_as_frame_has_csv_rows(images, tmp_path):
    settings = {"data": str(images), "preset": "demo", "methods": ["erm", "coral"]}
    rows = redomain.table("table1", tmp_path, settings, as_frame=True)
    assert rows["method"].tolist() == ["erm", "coral"]
    assert list(rows) == list(pd.read_csv(tmp_path / "results/table1.csv"))
    assert redomain.table("runs", tmp_path, settings, as_frame=True).empty
    rows = _parse_table("target,'=a,variant\n007,1.5,NA\n'-b,,\n")
    assert rows.astype(object).fillna(0).to_dict("list") == {
        "target": ["007", "-b"],
        "=a": [1.5, 0],
        "variant": ["NA", 0],
    }
