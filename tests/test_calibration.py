"""The temperature and the novelty score: their formulas, and their use by a fitted model."""

import json
import math
import re
from contextlib import chdir

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import scipy.linalg
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import save_file
from scipy.spatial.distance import cdist

import redomain
from helpers import REPOSITORY, TINY_SETTINGS, make_images
from redomain.batching.batches import DeviceFeatures
from redomain.cli import app
from redomain.engine import calibration, devices, model_io
from redomain.engine.objective import Objective, Task
from redomain.engine.predictor import Predictor
from redomain.nn.adapter import Adapter
from redomain.nn.backbones import Backbone
from redomain.nn.novelty import NoveltyScorer, fit_novelty_tensors

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def probe_model(images, tmp_path_factory):
    directory = tmp_path_factory.mktemp("probe")
    torch.manual_seed(0)
    state = Backbone("test_resnet", 24).network.state_dict()
    save_file({name: tensor.contiguous() for name, tensor in state.items()}, directory / "weights")
    settings = TINY_SETTINGS | {
        "train.backbone": "test_resnet",
        "train.weights": str(directory / "weights"),
        "train.freeze_backbone": True,
        "train.precision": "fp32",
    }
    return redomain.fit(images, directory / "model", "erm", settings=settings)


@pytest.mark.parametrize("true_temperature", [0.3, 4.0])
def test_temperature_recovers_known_scale(true_temperature):
    torch.manual_seed(0)
    logits = 2 * torch.randn(5000, 4)
    classes = torch.multinomial(logits.softmax(1), 1)[:, 0]
    actual = calibration.fit_temperature(logits * true_temperature, classes)
    assert actual == pytest.approx(true_temperature, rel=0.05)


@pytest.mark.parametrize("class_count", [2, 5])
def test_validation_without_errors_gives_platts_target(class_count):
    classes = torch.arange(18) % class_count
    logits = 30.0 * F.one_hot(classes)
    temperature = calibration.fit_temperature(logits, classes)
    assert (logits / temperature).softmax(1).max().item() == pytest.approx(19 / 20, abs=1e-4)


def test_temperature_and_threshold_use_only_validation_images():
    network = Objective(Task(Adapter(2), 2, 1, 0))
    network.classifier.load_state_dict({"weight": torch.eye(2), "bias": torch.zeros(2)})
    is_reference = np.arange(1500) < 500
    classes = (np.arange(1500) >= 1250).astype(int)  # a quarter of the validation images is missed
    features = torch.tensor([[0.0, 1.0], [1.0, 0.0]]).repeat_interleave(
        torch.tensor([500, 1000]), 0
    )
    header, _ = calibration.calibrate_model(
        network, DeviceFeatures(features), classes, np.zeros(1500), is_reference
    )
    assert 1 / (1 + math.exp(-1 / header["temperature"])) == pytest.approx(0.75, abs=0.003)
    assert header["ood_threshold"] == pytest.approx(1)


@pytest.mark.parametrize(("image_count", "width"), [(60, 8), (12, 40), (3, 5)])
def test_novelty_matches_naive_formula(image_count, width):
    torch.manual_seed(0)
    train, queries = torch.randn(image_count, width) + 1, torch.randn(20, width)
    classes = 2 * (torch.arange(image_count) % 2)
    unit = F.normalize(train).numpy()
    residuals = unit - pd.DataFrame(unit).groupby(classes.numpy()).transform("mean").to_numpy()
    covariance = residuals.T @ residuals
    regularised = np.eye(width) + covariance / (np.trace(covariance) / width)
    whitening = scipy.linalg.fractional_matrix_power(regularised, -0.5).real
    distances = np.sort(cdist(queries.numpy() @ whitening, unit @ whitening, "cosine"))
    actual = NoveltyScorer(**fit_novelty_tensors(train, classes))(queries)
    np.testing.assert_allclose(actual, distances[:, :5].max(1), atol=3e-3)


def test_threshold_flags_five_percent_of_new_scores():
    torch.manual_seed(0)
    thresholds = [calibration.compute_threshold(scores) for scores in torch.rand(2000, 39)]
    assert 1 - np.mean(thresholds) == pytest.approx(0.05, abs=0.003)
    assert calibration.compute_threshold(torch.tensor([1.0, 3.0, 2.0])) == 3


def test_embeddings_do_not_depend_on_custom_forward():
    class FlipAveraged(Objective):
        def forward(self, images):
            logits = super().forward(torch.cat([images.flip(3), images]))
            return logits.unflatten(0, (2, -1)).mean(0)

    network = FlipAveraged(Task(Backbone("small_cnn", 16), 2, 1, 0)).eval()
    images = torch.rand(3, 3, 16, 16)
    embeddings = calibration.compute_logits_and_embeddings(network, images)[1]
    torch.testing.assert_close(embeddings, network.backbone(images))


def test_run_with_target_is_not_calibrated(images, prepared, split, tmp_path):
    settings = TINY_SETTINGS | {"train.steps": 1}
    model = redomain.train(prepared, tmp_path / "model", split, settings=settings)
    assert redomain.predict(model, images / "red/bar")["is_ood"].isna().all()
    assert redomain.evaluate(model, images / "red")["ood_images"] is None


def test_predict_reports_foreign_images(probe_model, tmp_path, capsys):
    make_images(tmp_path / "images", per_class=2, seed=3)
    for index, noise in enumerate(np.random.default_rng(0).integers(0, 90, (6, 30, 30, 3))):
        Image.fromarray(noise.astype(np.uint8)).save(tmp_path / f"images/noise{index}.png")
    arguments = [probe_model, tmp_path / "images", "--out", tmp_path / "out.csv"]
    app(["predict", *map(str, arguments)], standalone_mode=False)
    rows = pd.read_csv(tmp_path / "out.csv")
    is_noise = rows["path"].str.startswith("noise")
    assert rows["is_ood"][is_noise].all()
    assert rows["is_ood"][~is_noise].mean() < 0.3
    assert capsys.readouterr().err.startswith(f"{rows['is_ood'].sum()} of 24 images")


def test_cached_features_need_no_device(probe_model, images, prepared, tmp_path, monkeypatch):
    calls, acquire_device = [], devices.acquire_device
    monkeypatch.setattr(
        devices, "acquire_device", lambda *args: calls.append(args) or acquire_device(*args)
    )
    redomain.predict(probe_model, images)
    from_cache, from_files = (redomain.evaluate(probe_model, data) for data in (prepared, images))
    assert from_cache["confusion"] == from_files["confusion"]
    assert not calls

    paths = [*make_images(tmp_path, per_class=1, seed=9).glob("*/*/*"), *images.glob("*/*/0.png")]
    actual = redomain.predict(probe_model, pd.DataFrame({"path": sorted(paths)}))
    assert len(calls) == 1
    expected = redomain.load_model(probe_model).predict(sorted(paths))
    pd.testing.assert_frame_equal(actual.drop(columns="path"), expected, atol=1e-4)


def test_frozen_embeddings_exclude_adapter(probe_model, pixels):
    predictor = Predictor(probe_model, CPU)
    inference = predictor.infer_cached(pixels, np.arange(90) % 3)
    head = model_io.load_model(probe_model, CPU, takes_features=True)
    logits = head(torch.tensor(inference.embeddings)) / predictor.calibration["temperature"]
    np.testing.assert_allclose(inference.probabilities, logits.softmax(1).detach(), atol=1e-5)
    np.testing.assert_allclose(inference.predictions["confidence"], inference.probabilities.max(1))


def test_probe_exports_match_predict(probe_model, tmp_path):
    pixels = np.random.default_rng(0).integers(150, 256, (3, 24, 24, 3), np.uint8)
    model = redomain.load_model(probe_model)
    exported = redomain.export(probe_model, tmp_path / "exported")
    expected, expected_probabilities = model.predict(pixels), model.predict_proba(pixels)
    config = json.loads((exported / "config.json").read_text())
    inputs = (pixels / 255 - config["preprocessing"]["mean"]) / config["preprocessing"]["std"]
    inputs = inputs.transpose(0, 3, 1, 2).astype(np.float32)

    def run_onnx(name):
        return onnxruntime.InferenceSession(exported / name).run(None, {"images": inputs})

    (onnx_logits,) = run_onnx("model.onnx")
    _, probabilities, scores, is_ood, embeddings = run_onnx("model_with_scores.onnx")
    page, namespace = (REPOSITORY / "docs/shipping.md").read_text(), {"config": config}
    with torch.no_grad(), chdir(tmp_path):
        for code in re.findall(r"```python\n(import (?:onnxruntime|timm).*?)```", page, re.S):
            exec(code, {"batch": inputs}, namespace)
            assert namespace["is_ood"].tolist() == expected["is_ood"].tolist()
        timm_logits, timm_scores = (
            namespace["network"](torch.tensor(inputs)),
            namespace["ood_score"],
        )
    for actual in (probabilities, torch.tensor(onnx_logits).softmax(1), timm_logits.softmax(1)):
        np.testing.assert_allclose(actual, expected_probabilities, atol=1e-3)
    for actual in (scores, timm_scores):
        np.testing.assert_allclose(actual, expected["ood_score"], atol=1e-4)
    np.testing.assert_allclose(embeddings, model.embed(pixels), atol=1e-4)
    assert is_ood.tolist() == expected["is_ood"].tolist()
