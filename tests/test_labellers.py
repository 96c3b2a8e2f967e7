"""Stage 1: invariants of all labellers, and each labeller's algorithm."""

import re
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import normalized_mutual_info_score as nmi

import redomain
from helpers import (
    CHECKPOINT_EVERY_STEP,
    TINY_SETTINGS,
    interrupt_at,
    make_images,
    read_parquet_header,
)
from redomain import RedomainError
from redomain.config import registry
from redomain.data.labels_file import align_with_given
from redomain.labellers import eiil, ipirm, kerhrm
from redomain.labellers.division import merge_small_domains
from redomain.utils import progress

FAST_SETTINGS = TINY_SETTINGS | {"stage1.ipirm.steps": 20, "stage1.eiil.epochs": 1}
FITTED_LABELLERS = [name for name in registry.list_plugins("labeller") if name != "given"]


@pytest.mark.parametrize("labeller", FITTED_LABELLERS)
def test_labels_depend_only_on_training_images(images, split, tmp_path, labeller):
    rows = pd.read_parquet(split)
    modified_data = shutil.copytree(images, tmp_path / "other")
    noise = make_images(tmp_path / "noise", seed=1)
    for path in rows["path"][rows["role"] != "train"]:
        shutil.copy(noise / path, modified_data / path)
    results = []
    for data in (images, modified_data):
        data_split = redomain.split(
            data, tmp_path / f"from {data.name}/split", "red", settings=FAST_SETTINGS
        )
        file = redomain.labels(
            data,
            data_split.with_name("labels"),
            labeller,
            3,
            split=data_split,
            settings=FAST_SETTINGS,
        )
        labels = pd.read_parquet(file)
        assert labels["path"].tolist() == rows.query("role != 'test'")["path"].tolist()
        assert sorted(set(labels["domain"])) == list(range(labels["domain"].max() + 1))
        results.append((labels.query("fitted")["domain"], read_parquet_header(file)["candidates"]))
    assert results[0][1] == results[1][1]
    assert align_with_given(results[0][0], results[1][0].to_numpy())[1] == 0
    assert results[0][0].nunique() > 1


def test_labelling_preserves_the_global_generator_state(prepared, split, tmp_path):
    expected = torch.get_rng_state()
    redomain.labels(prepared, tmp_path / "labels", "eiil", split=split, settings=FAST_SETTINGS)
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize("call_number", [1, 2, 3, 4, 5])
def test_resumed_labelling_equals_uninterrupted_labelling(
    prepared, split, tmp_path, monkeypatch, call_number
):
    arguments = {
        "labeller": "htcl",
        "split": split,
        "settings": TINY_SETTINGS | CHECKPOINT_EVERY_STEP,
    }
    uninterrupted = redomain.labels(prepared, tmp_path / "unbroken", **arguments)
    executed_steps = interrupt_at(monkeypatch, call_number)
    with pytest.raises(KeyboardInterrupt):
        redomain.labels(prepared, tmp_path / "resumed", **arguments)
    resumed = redomain.labels(prepared, tmp_path / "resumed", **arguments)
    assert len(executed_steps) == 5 + 1
    assert uninterrupted.read_bytes() == resumed.read_bytes()


def test_stage_1_logs_image_counts_and_heterogeneity(
    prepared, split, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    file = redomain.labels(
        prepared, tmp_path / "labels", "htcl", split=split, settings=TINY_SETTINGS
    )
    stderr = capsys.readouterr().err
    # Of 48 images, pretraining takes a batch of 32, and each of the 4 later epochs takes all.
    assert re.findall(r"(\d+)/224 images", stderr) == ["80", "128", "176"]
    logged_scores = re.findall(r"candidate \d of 2 has (?:H = (.*)|no pairs)", stderr)
    stored_scores = [candidate["H"] for candidate in read_parquet_header(file)["candidates"]]
    assert [float(h) if h else None for h in logged_scores] == pytest.approx(
        stored_scores, abs=0.005
    )


def test_labels_file_columns_and_header(prepared, split, tmp_path):
    file = redomain.labels(
        prepared, tmp_path / "labels", "htcl", split=split, settings=TINY_SETTINGS
    )
    labels, header, roles = pd.read_parquet(file), read_parquet_header(file), pd.read_parquet(split)
    assert list(labels)[:5] == ["path", "class_name", "domain", "given_domain", "fitted"]
    assert labels["path"].tolist() == roles.query("role != 'test'")["path"].tolist()
    assert (
        labels.query("fitted")["path"].tolist() == roles.query("role == 'train'")["path"].tolist()
    )
    assert (header["format_version"], header["labeller"]) == (1, "htcl")
    candidates = header["candidates"]
    assert [candidate["origin"] for candidate in candidates] == ["given", "generated"]
    best_candidate = min(
        (candidate for candidate in candidates if candidate["H"] is not None),
        key=lambda candidate: candidate["H"],
    )
    assert [candidate for candidate in candidates if candidate["chosen"]] == [best_candidate]
    assert sorted(labels.query("fitted")["domain"].value_counts()) == sorted(
        best_candidate["sizes"]
    )


def test_small_domains_merge_into_nearest_without_dropping_images():
    domains = np.array([0] * 5 + [1] * 5 + [2] + [3])
    features = np.array([0.0] * 5 + [10] * 5 + [9] + [1])[:, None]
    merged = merge_small_domains(domains, features, np.arange(12) < 11, smallest=3)
    assert merged.tolist() == [0] * 5 + [1] * 5 + [1, 0]


def test_align_with_given_ignores_domain_renumbering():
    given = np.array([0, 0, 1, 1, 2, 2, 2, 2])
    aligned, changed_percent = align_with_given(np.array([7, 7, 0, 0, 3, 3, 3, 0]), given)
    assert (aligned.tolist(), changed_percent) == ([0, 0, 1, 1, 2, 2, 2, 1], 12.5)


@pytest.mark.parametrize("labeller", ["htcl", "kmeans"])
def test_initial_candidate_is_style_without_given_domains(images, tmp_path, labeller):
    rows = pd.read_parquet(
        redomain.prepare(images, tmp_path / "p", TINY_SETTINGS) / "samples.parquet"
    )
    rows.assign(path=f"{images}/" + rows["path"])[["path", "class_name"]].to_csv(
        tmp_path / "list.csv"
    )
    file = redomain.labels(
        tmp_path / "list.csv", tmp_path / "labels", labeller, 3, settings=TINY_SETTINGS
    )
    first, last = read_parquet_header(file)["candidates"]
    assert (first["origin"], first["sizes"]) == ("style", [30, 30, 30])
    assert pd.read_parquet(file)["given_domain"].isna().all()
    assert last["chosen"] or labeller == "htcl"  # kmeans always selects its last candidate
    with pytest.raises(RedomainError, match="needs data with domains"):
        redomain.labels(tmp_path / "list.csv", tmp_path / "labels", "given")


def test_random_labeller_is_class_stratified_and_seeded(prepared, tmp_path):
    first, second = (
        pd.read_parquet(redomain.labels(prepared, tmp_path / f"labels{seed}", "random", seed=seed))
        for seed in (0, 1)
    )
    assert (pd.crosstab(first["class_name"], first["domain"]) == 10).all(axis=None)
    assert nmi(first["domain"], second["domain"]) < 0.1


def test_mmld_separates_domains_by_brightness(tmp_path):
    data = make_images(tmp_path / "data", domains=["blue", "red"])
    for file in data.glob("blue/*/*"):
        Image.open(file).point(lambda value: value // 3).save(file)
    labels = pd.read_parquet(
        redomain.labels(data, tmp_path / "labels", "mmld", settings=TINY_SETTINGS)
    )
    assert nmi(labels["domain"], labels["given_domain"]) > 0.9


def test_eiil_gradient_matches_autograd_of_logit_scale():
    torch.manual_seed(0)
    logits, classes = torch.randn(20, 4).double(), torch.randint(4, (20,))
    scales = torch.ones(20, 1, dtype=torch.float64, requires_grad=True)
    F.cross_entropy(logits * scales, classes, reduction="sum").backward()
    torch.testing.assert_close(eiil.compute_irm_gradients(logits, classes), scales.grad[:, 0])


def test_eiil_splits_on_gradient_sign_and_populates_extra_domains():
    torch.manual_seed(0)
    gradients = torch.cat([-(torch.rand(240) ** 6), 3 * torch.rand(60)]).double()
    assert nmi(eiil.infer_domains(gradients, 2), gradients > 0) == 1
    assert eiil.infer_domains(gradients, 4).bincount(minlength=4).min() > 30


def test_ipirm_terms_match_reference_on_hard_subsets():
    torch.manual_seed(0)
    similarities, subsets = torch.randn(12, 12), torch.arange(12) % 3
    risks, gradients = ipirm.compute_subset_infonce(similarities, F.one_hot(subsets).float())
    for subset in range(3):
        scale = torch.ones((), requires_grad=True)
        subset_similarities = similarities[subsets == subset][:, subsets == subset]
        risk = F.cross_entropy(scale * subset_similarities, torch.arange(4))
        torch.testing.assert_close(risks[subset], risk)
        torch.testing.assert_close(gradients[subset], torch.autograd.grad(risk, scale)[0])


def test_kerhrm_separates_opposite_class_correlations():
    rng = np.random.default_rng(0)
    classes, domains = rng.integers(2, size=(2, 400))
    signs = np.stack([2 * classes - 1, (2 * classes - 1) * (2 * domains - 1)], 1)
    features = signs * [0.3, 3] + rng.normal(0, 0.3, (400, 2))
    sources = SimpleNamespace(fitted=np.ones(400, bool), seed=0, count=2)
    assert nmi(kerhrm.cluster_samples(features, np.eye(2)[classes], sources, 2), domains) > 0.9
