import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageFilter
from sklearn.metrics import mutual_info_score
from sklearn.metrics import normalized_mutual_info_score as nmi

import redomain
from helpers import TINY_SETTINGS, make_images, read_parquet_header
from redomain.labellers import style
from redomain.labellers.components import self_training
from redomain.labellers.components.class_residuals import Projection, compute_class_residuals
from redomain.labellers.components.self_training import SelfTraining
from redomain.labellers.division import Sources


def test_style_recovers_colour_domains_of_figure_1(tmp_path):
    shapes = make_images(tmp_path / "shapes", per_class=20, domains=["blue", "red"])
    for file in shapes.glob("*/*/*.png"):  # each given domain has both colours
        colour, shape = file.parts[-3:-1]
        directory = tmp_path / "mixed" / f"half {int(file.stem) % 2}" / shape
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory / f"{colour} {file.name}")
    file = redomain.labels(tmp_path / "mixed", tmp_path / "labels.parquet", settings=TINY_SETTINGS)
    labels = pd.read_parquet(file)
    assert read_parquet_header(file)["labeller"] == "style"
    assert nmi(labels["domain"], labels["path"].str.contains("/red ")) == 1
    assert read_parquet_header(file)["changed_domain_percent"] == 50
    style_score, given_score = redomain.heterogeneity(file)["H"]
    assert style_score < -0.3 < -0.1 < given_score


def test_style_finds_blur_without_given_domains_or_count(tmp_path):
    shapes = make_images(tmp_path / "shapes", per_class=60, domains=["red"]) / "red"
    for file in shapes.glob("*/*[012].png"):
        Image.open(file).filter(ImageFilter.GaussianBlur(1.5)).save(file)
    labels = pd.read_parquet(redomain.labels(shapes, tmp_path / "labels", settings=TINY_SETTINGS))
    assert nmi(labels["domain"], labels["path"].str.contains(r"[012]\.png")) == 1


def test_identical_images_have_no_domain_structure(tmp_path):
    for index in range(24):
        (tmp_path / f"data/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20, 20), "white").save(tmp_path / f"data/{index % 2}/{index}.png")
    file = redomain.labels(tmp_path / "data", tmp_path / "labels", settings=TINY_SETTINGS)
    assert set(pd.read_parquet(file)["domain"]) == {0}
    assert "No domain structure" in read_parquet_header(file)["note"]


def make_features(shares, classes=6, count=1500, gap=7.0, lacking=False, subclass=False):
    """Generate class + domain + noise features. Class separation far exceeds domain separation."""
    rng = np.random.default_rng(0)
    labels = rng.integers(classes, size=count)
    domains = rng.choice(len(shares), count, p=np.divide(shares, sum(shares)))
    if lacking:
        domains[(domains == 0) & (labels % 2 == 0)] = 1
    features = 5 * rng.normal(size=(classes, 40))[labels] + rng.normal(size=(count, 40))
    features += gap / 2**0.5 * np.linalg.qr(rng.normal(size=(40, 40)))[0][domains]
    if subclass:
        features[(labels == 0) & (rng.random(count) < 0.5)] += 4 * rng.normal(size=40)
    fitted = np.arange(count) % 5 > 0
    features = features.astype(np.float32)
    projection = Projection({"only": features[fitted]}, {"only": 32}, labels[fitted])
    residuals = compute_class_residuals(projection({"only": features}), labels, fitted)
    return residuals, labels, domains


def discover_domains(residuals, labels, count, seed=0):
    fitted = residuals.fitted.numpy()
    sources = Sources(labels, None, fitted, count, seed, None, None, None, "", "", None)
    return style.choose_domain_count(residuals, sources, most_domains=5)


@pytest.mark.parametrize(
    "options",
    [
        {"shares": [1, 1, 1]},
        {"shares": [12, 3, 1]},
        {"shares": [1, 1, 1], "classes": 40},
        {"shares": [1, 1, 1], "lacking": True},
        {"shares": [1, 1, 1], "subclass": True},
    ],
    ids=str,
)
def test_domains_are_found_despite_larger_class_separation(options):
    residuals, labels, domains = make_features(**options)
    first, second = (discover_domains(residuals, labels, 3, seed) for seed in (0, 1))
    unfitted = ~residuals.fitted.numpy()
    assert nmi(first.domains, domains) > 0.95
    assert nmi(first.domains[unfitted], domains[unfitted]) > 0.95
    assert nmi(first.domains, second.domains) > 0.97
    assert first.note is None


@pytest.mark.parametrize("count", [2, 3, 4])
def test_domain_count_is_estimated(count):
    residuals, labels, _ = make_features([1] * count)
    assert len(set(discover_domains(residuals, labels, None).domains)) == count


@pytest.mark.parametrize(("requested_count", "expected_count"), [(None, 1), (3, 3)])
def test_absence_of_structure_is_reported(requested_count, expected_count):
    division = discover_domains(*make_features([1])[:2], requested_count)
    assert len(set(division.domains)) == expected_count
    assert "No domain structure" in division.note


def test_score_penalises_mutual_information_with_the_classes(monkeypatch):
    residuals, labels, domains = make_features([1, 1, 1], count=300, lacking=True)
    fitted, training = residuals.fitted.numpy(), SelfTraining(residuals)
    score = training.compute_quality(torch.tensor(domains[fitted])).score
    monkeypatch.setattr(self_training, "_CLASS_INFORMATION_WEIGHT", 0)
    penalty = training.compute_quality(torch.tensor(domains[fitted])).score - score
    assert penalty == pytest.approx(3 * mutual_info_score(labels[fitted], domains[fitted]), 1e-3)


def test_self_training_predictions_exclude_held_out_image_or_class():
    training = SelfTraining(make_features([1, 1], count=200)[0])
    features, targets = training.features.double(), torch.randn(160, 2)

    def predict_with_ridge(held_out):
        training_features = features[~held_out]
        gram = training_features.T @ training_features + 1e-3 * 160 * torch.eye(
            training_features.shape[1]
        )
        return (
            features[held_out]
            @ torch.linalg.solve(gram, training_features.T @ targets[~held_out].double())
        ).float()

    image_mask, class_mask = torch.arange(160) == 7, training.classes == 2
    torch.testing.assert_close(
        training._predict_leave_one_out(targets)[image_mask],
        predict_with_ridge(image_mask),
        atol=1e-4,
        rtol=0,
    )
    torch.testing.assert_close(
        training._predict_held_out_classes(targets)[class_mask],
        predict_with_ridge(class_mask),
        atol=1e-4,
        rtol=0,
    )
