"""Finding a shortcut, and training past it."""

from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import homogeneity_score, mutual_info_score, normalized_mutual_info_score

import redomain
from helpers import TINY_SETTINGS, have_equal_weights, read_parquet_header
from redomain.artifacts import parquet
from redomain.batching.batches import DeviceFeatures, TrainingSet
from redomain.batching.sampling import Sampler
from redomain.config import registry
from redomain.config.settings import ShortcutList, Train, resolve_settings
from redomain.data.scan import Sample, scan_data
from redomain.data.shortcut_lists import draw_rows, get_list_file
from redomain.engine.objective import Task
from redomain.engine.trainer import Trainer
from redomain.engine.validation import ValidationSet
from redomain.labellers import xrm
from redomain.labellers.components.domain_mixture import (
    compute_mutual_information,
    count_cells,
    merge_redundant_domains,
)
from redomain.labellers.shortcut import find_shortcut
from redomain.methods.dfr import fit_sparse_heads, undersample_groups
from redomain.nn.adapter import Adapter
from redomain.planning.plan import Plan


def draw_features(seed, agreement, count=900, flipped_share=0.0):
    """Return two classes with a weak cue, and an attribute with a strong one."""
    rng = np.random.default_rng(seed)
    classes = rng.integers(2, size=count)
    attributes = np.where(rng.random(count) < agreement, classes, 1 - classes)
    features = rng.normal(size=(count, 24)).astype(np.float32)
    features[:, 0] += 2.5 * classes
    features[:, 1:5] += 5 * attributes[:, None]
    classes = np.where(rng.random(count) < flipped_share, 1 - classes, classes)
    return torch.from_numpy(features), classes, attributes


def search(features, classes, given=None):
    views = dict(
        zip(("middle", "early", "peaks"), (features - features.mean(0)).split(8, 1), strict=True)
    )
    return find_shortcut(views, features, classes, np.ones(len(classes), bool), given, 0)


@pytest.mark.parametrize("seed", range(3))
def test_an_attribute_that_follows_the_class_is_found(seed):
    features, classes, attributes = draw_features(seed, 0.95)
    division = search(features, classes)
    assert homogeneity_score(attributes, division.domains) > 0.95
    assert division.shortcut["strength"] == pytest.approx(0.9, abs=0.05)
    accuracy = division.shortcut["minority_accuracy"]
    assert accuracy["corrected"] > accuracy["plain"] + 20


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("agreement", "flipped_share"), [(0.5, 0), (1, 0), (1, 0.05), (0.5, 0.05)])
def test_independent_domains_distinct_classes_and_wrong_labels_are_no_shortcut(
    seed, agreement, flipped_share
):
    features, classes, attributes = draw_features(seed, agreement, flipped_share=flipped_share)
    assert search(features, classes, attributes).shortcut is None


def test_mutual_information_equals_scikit_learns():
    classes, domains = torch.randint(4, (2, 200), generator=torch.Generator().manual_seed(0))
    expected = mutual_info_score(classes, domains)
    assert compute_mutual_information(count_cells(classes, domains)) == pytest.approx(expected)


def test_domains_with_the_same_classes_are_merged():
    counts = torch.tensor([[90, 5, 5], [5, 90, 5], [45, 2, 3], [4, 4, 90], [2, 45, 2]])
    assert merge_redundant_domains(counts).tolist() == [0, 1, 0, 2, 1]


def build_trainer(method, features, classes, domains, **options):
    torch.manual_seed(0)
    task = Task(Adapter(features.shape[1]), 2, 2, len(classes))
    objective = registry.find_plugin("method", method).load()(task, **options)
    data = TrainingSet(
        DeviceFeatures(features), classes, domains, Sampler(domains, classes, 64, 0), None
    )
    trainer = Trainer(objective, data, Train(), method)
    objective.before_step(trainer)
    return trainer


def test_logit_adjustment_adds_each_domains_log_prior():
    features, classes, domains = draw_features(0, 0.9)
    trainer = build_trainer("logit_adjustment", features, classes, domains, temperature=0.7)
    batch, losses = trainer.data.load_batch(0), []
    for image, label, domain in zip(batch.images, batch.classes, batch.domains, strict=True):
        counts = np.bincount(classes[domains == int(domain)]) + 0.5
        logits = trainer.objective(image[None])[0] + 0.7 * torch.tensor(counts / counts.sum()).log()
        losses.append(-logits.log_softmax(0)[label].item())
    assert trainer.objective.losses(batch)["classification"].item() == pytest.approx(
        np.mean(losses), 1e-5
    )


def test_group_balance_gives_every_group_the_same_expected_weight():
    features, classes, domains = draw_features(0, 0.8)
    trainer = build_trainer("group_balance", features, classes, domains)
    totals = torch.zeros(2, 2)
    for step in range(300):
        batch = trainer.data.load_batch(step)
        cells = (batch.domains, batch.classes)
        totals.index_put_(cells, trainer.objective.weights[cells], accumulate=True)
    torch.testing.assert_close(totals / (300 * 64), torch.full((2, 2), 0.25), atol=0.01, rtol=0)


def test_groupdro_can_weight_class_groups():
    features, classes, domains = draw_features(0, 0.7)
    trainer = build_trainer("groupdro", features, classes, domains, class_groups=True, step_size=2)
    batch = trainer.data.load_batch(0)
    losses = F.cross_entropy(trainer.objective(batch.images), batch.classes, reduction="none")
    risks = torch.stack(
        [
            losses[(batch.domains == domain) & (batch.classes == label)].mean()
            for domain in range(2)
            for label in range(2)
        ]
    )
    expected = (2 * risks).softmax(0) @ risks
    torch.testing.assert_close(trainer.objective.losses(batch)["classification"], expected)


def test_dfrs_solver_reaches_scikit_learns_objective():
    rng = np.random.default_rng(0)
    classes = rng.integers(3, size=60)
    features = rng.normal(size=(60, 10)) + np.eye(10)[classes]
    reference = LogisticRegression(alpha=3, l1_ratio=1, solver="saga", tol=1e-8, max_iter=10**4)
    reference.fit(features, classes)
    (head,) = fit_sparse_heads(
        torch.tensor(features).float()[None], torch.tensor(classes)[None], 3, 3
    )
    probabilities = (torch.tensor(features).float() @ head[:-1] + head[-1]).softmax(1)
    np.testing.assert_allclose(probabilities, reference.predict_proba(features), atol=0.01)


def test_dfr_refits_on_balanced_groups_and_ignores_the_attribute():
    features, classes, domains = draw_features(0, 0.9)
    groups = 2 * domains + classes
    subset = undersample_groups(np.arange(900), groups, np.random.default_rng(0))
    assert np.bincount(groups[subset]).tolist() == [np.bincount(groups).min()] * 4
    objective = build_trainer("dfr", features, classes, domains).objective
    objective.refit(ValidationSet(DeviceFeatures(features), classes, 0 * domains, groups), 0)
    test_features, test_classes, _ = draw_features(1, 0.0)
    assert (objective(test_features).argmax(1).numpy() == test_classes).mean() > 0.8


@pytest.mark.parametrize(("metric", "reduce"), [("group_mean", np.mean), ("worst_group", np.min)])
def test_validation_can_select_by_groups(metric, reduce):
    features, classes, domains = draw_features(0, 0.8, 200)
    model, groups = torch.nn.Linear(24, 2), 2 * domains + classes
    is_correct = model(features).argmax(1).numpy() == classes
    expected = reduce([100 * is_correct[groups == group].mean() for group in range(4)])
    validation = ValidationSet(DeviceFeatures(features), classes, 0 * domains, groups, metric)
    assert validation(model).accuracy == pytest.approx(expected)


def test_xrms_twins_misclassify_the_minority():
    assert xrm.compute_flip_probability(torch.tensor([0.25, 1.0]), 4).tolist() == [0, 1]
    features, classes, attributes = draw_features(0, 0.9)
    features = F.pad(features - features.mean(0), (0, 1), value=1)
    twins, flip_count = xrm.train_twins(features, torch.tensor(classes), 1e-2, 100, 0)
    is_wrong = ((features @ twins).argmax(2) != torch.tensor(classes)).any(0).numpy()
    assert flip_count > 0
    assert (is_wrong == (attributes != classes)).mean() > 0.97


@pytest.mark.parametrize("seed", range(3))
def test_a_drawn_list_has_a_dominant_domain_per_class_and_a_balanced_test_split(seed):
    samples = [
        Sample(f"{domain}/{name}/{index}", name, domain, None, f"{domain}{name}{index}")
        for domain in "abc"
        for name in "xyz"
        for index in range(80)
    ]
    rows = pd.DataFrame(draw_rows(samples, ShortcutList(seed, 0.1)))
    assert rows["path"].is_unique
    assert rows.equals(pd.DataFrame(draw_rows(samples[::-1], ShortcutList(seed, 0.1))))
    train, test = (rows[rows["split"] == split] for split in ("train", "test"))
    assert train["is_minority"].mean() == pytest.approx(0.1, abs=0.015)
    assert train[~train["is_minority"]].groupby("attribute")["class_name"].nunique().eq(1).all()
    assert test.groupby(["class_name", "attribute"]).size().tolist() == [20] * 9


def test_without_a_shortcut_recommended_trains_as_on_the_given_domains(prepared, tmp_path):
    arguments = {"settings": TINY_SETTINGS}
    default = redomain.fit(prepared, tmp_path / "default", **arguments)
    given = redomain.fit(prepared, tmp_path / "given", "recommended+given", **arguments)
    assert have_equal_weights(default, given)


@pytest.mark.slow
def test_fit_finds_and_corrects_the_demos_shortcut(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (row, _) = Plan(resolve_settings({"tables": "shortcuts"}), True).get_rows("shortcuts")
    settings = {"preset": "demo", "train.steps": 80, "train.batch_size": 48}
    data, scores = redomain.prepare(row.data.path, "prepared", settings), {}
    for method in ("erm", "recommended"):
        model = redomain.fit(data, f"{method}.safetensors", method, settings=settings)
        scores[method] = redomain.evaluate(model, data, group_by="attribute")
    assert "Found a shortcut" in capsys.readouterr().err
    assert (
        scores["recommended"]["worst_group_accuracy"] > scores["erm"]["worst_group_accuracy"] + 15
    )

    split = redomain.split(data, "split.parquet", "test", settings=settings)
    oracle, found = (
        redomain.labels(data, f"{name}.parquet", name, split=split, settings=settings)
        for name in ("oracle", "shortcut")
    )
    assert set(read_parquet_header(found)["shortcut"]["classes"]) == {"0-4", "5-9"}
    domains = [pd.read_parquet(file)["domain"] for file in (oracle, found)]
    assert normalized_mutual_info_score(*domains) > 0.9


def test_a_list_is_drawn_from_a_manifest_with_groups_and_outside_images(images, tmp_path):
    paths = sorted(images.glob("*/*/*.png"))
    rows = pd.DataFrame(
        {
            "path": paths,
            "class_name": [path.parent.name for path in paths],
            "domain": [path.parent.parent.name for path in paths],
            "group": [index // 5 for index in range(len(paths))],
        }
    )
    rows.to_csv(tmp_path / "manifest.csv", index=False)
    with chdir(tmp_path):
        file = get_list_file("shapes", scan_data(tmp_path / "manifest.csv"), ShortcutList())
        split = pd.read_parquet(redomain.split(file, "split.parquet", "test"))
    assert set(split["role"]) >= {"train", "test"}
    assert "unused" not in set(split["role"])


def test_a_labels_file_keeps_its_shortcut_as_a_labeller(prepared, split, tmp_path):
    rows, header = parquet.read_table(
        redomain.labels(prepared, tmp_path / "given.parquet", "given", split=split), "labels"
    )
    finding = {"found": True, "strength": 0.9, "classes": {"bar": 0.9}}
    file = tmp_path / "found.parquet"
    parquet.write_table(file, "labels", rows, header | {"shortcut": finding})
    adopted = redomain.labels(prepared, tmp_path / "adopted.parquet", file, split=split)
    assert read_parquet_header(adopted)["shortcut"] == finding


def test_fit_does_not_call_dfrs_validation_images_held_out(prepared, tmp_path, capsys):
    redomain.fit(prepared, tmp_path / "model", "dfr", settings=TINY_SETTINGS)
    log = capsys.readouterr().err
    assert "cross-validation gives" in log
    assert "held-out" not in log
