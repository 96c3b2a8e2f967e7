"""Files that commit 926a39f wrote, in tests/format_version_1, open and give the same results."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import redomain
from helpers import TINY_SETTINGS, make_images
from redomain.artifacts import headers, parquet

DIRECTORY = Path(__file__).with_name("format_version_1")
MODEL, PREPARED = DIRECTORY / "model.safetensors", DIRECTORY / "prepared"
SPLIT, LABELS = DIRECTORY / "split.parquet", DIRECTORY / "labels.parquet"


def test_the_model_gives_its_stored_predictions(tmp_path):
    actual = redomain.predict(MODEL, make_images(tmp_path, per_class=4))
    expected = pd.read_csv(DIRECTORY / "predictions.csv")
    pd.testing.assert_frame_equal(actual[list(expected)], expected, check_dtype=False, atol=1e-3)
    assert actual[["ood_score", "is_ood"]].isna().all(axis=None)


def test_the_cache_and_the_split_give_the_stored_scores():
    file = DIRECTORY / "scores.json"
    expected = headers.parse_header(file, "scores", file.read_bytes())
    actual = redomain.evaluate(MODEL, PREPARED, split=SPLIT)
    assert {key: actual[key] for key in expected} == expected


def test_the_cache_gives_the_stored_split_and_the_labels_train_a_model(tmp_path):
    split = redomain.split(PREPARED, tmp_path / "split.parquet", "red")
    pd.testing.assert_frame_equal(
        parquet.read_table(split, "split")[0], parquet.read_table(SPLIT, "split")[0]
    )
    settings = TINY_SETTINGS | {"train.image_size": 16}
    model = redomain.train(PREPARED, tmp_path / "model", SPLIT, LABELS, "coral", settings)
    assert redomain.evaluate(model, PREPARED, split=SPLIT)["labeller"] == "random"


def test_a_new_export_equals_the_stored_one(tmp_path):
    exports = [DIRECTORY / "export", redomain.export(MODEL, tmp_path)]
    stored, new = (json.loads((export / "config.json").read_text()) for export in exports)
    assert stored == new
    images = {"images": np.random.default_rng(0).random((2, 3, 16, 16), np.float32)}
    sessions = (onnxruntime.InferenceSession(export / "model.onnx") for export in exports)
    np.testing.assert_allclose(*(session.run(None, images)[0] for session in sessions), atol=1e-4)


def test_a_stored_split_is_replaced_only_by_a_split_of_its_own_data(images, tmp_path):
    (file := tmp_path / "split.parquet").write_bytes(SPLIT.read_bytes())
    with pytest.raises(redomain.RedomainError, match="other inputs"):
        redomain.split(images, file, "red")
    redomain.split(PREPARED, file, "red")


def test_an_invalid_header_field_is_named(tmp_path):
    rows, header = parquet.read_table(SPLIT, "split")
    parquet.write_table(tmp_path / "split.parquet", "split", rows, header | {"seed": "first"})
    with pytest.raises(redomain.RedomainError, match="invalid header field seed"):
        redomain.train(PREPARED, tmp_path / "model", tmp_path / "split.parquet")
