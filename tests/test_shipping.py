"""Fit, predict, evaluate and export: from an image directory to a standalone model."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnxruntime
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

import redomain
from helpers import (
    CHECKPOINT_EVERY_STEP,
    REPOSITORY,
    TINY_SETTINGS,
    have_equal_weights,
    interrupt_at,
    make_images,
)
from redomain import RedomainError
from redomain.artifacts import headers
from redomain.artifacts.pretrained_weights import get_timm_name
from redomain.cli import app
from redomain.engine import model_io
from redomain.engine.predictor import Predictor
from redomain.steps.fit import _describe_minority

CPU = torch.device("cpu")
CONVERGING_SETTINGS = TINY_SETTINGS | {"train.steps": 40}


@pytest.fixture(scope="module")
def model(images, tmp_path_factory):
    return redomain.fit(
        images, tmp_path_factory.mktemp("fitted") / "model", settings=CONVERGING_SETTINGS
    )


@pytest.fixture
def unseen_image_directory(tmp_path):
    return make_images(tmp_path / "new", per_class=4, seed=5)


@pytest.mark.slow
def test_tutorial_commands_and_code_run(tmp_path):
    """Run the shell and Python blocks on a small dataset and a small untrained network."""
    make_images(tmp_path / "photos", per_class=6, domains=["blue", "green"])
    make_images(tmp_path, per_class=7, seed=1, domains=["red"]).joinpath("red").rename(
        tmp_path / "new_site"
    )
    small_options = "--preset demo --set train.steps=6 --set train.backbone=resnet10t"
    small_options += (
        " --set train.weights=random --set train.batch_size=16 --set train.validate_every=0.5"
    )
    page = (REPOSITORY / "docs/tutorial.md").read_text()
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    script = script.replace(" --preset probe", "").replace(" audit ", " audit --preset demo ")
    script = re.sub(r"(?m)^redomain (run|fit) ", rf"redomain \1 {small_options} ", script)
    # Only the export needs a timm network, whose import would slow each of the workflow's jobs.
    run_options = "--targets blue --set train.backbone=small_cnn"
    script = re.sub(r"(?m)^redomain run .*", rf"\g<0> {run_options}", script)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "With two domains, each fold has one source" in result.stdout
    assert "Confusion matrix" in result.stdout

    expected = pd.read_csv(tmp_path / "predictions.csv").iloc[0]
    Image.open(tmp_path / "new_site" / expected["path"]).save(tmp_path / "photo.jpg", "PNG")
    standalone_snippets = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "redomain" not in code
    ]
    code = "import sys; sys.modules['redomain'] = None\n" + "".join(standalone_snippets)
    stdout = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert stdout.split() == [expected["prediction"]] * 2


def test_fit_writes_only_a_model_trained_on_all_domains(model):
    header = model_io.read_header(model)
    assert (header["domains"], header["target"]) == (3, None)
    assert list(model.parent.iterdir()) == [model]


def test_fit_discovers_domains_when_method_requires_them(images, tmp_path):
    header = model_io.read_header(
        redomain.fit(images / "red", tmp_path / "m", "coral", settings=TINY_SETTINGS)
    )
    assert (header["labeller"], header["changed_domain_percent"]) == ("style", None)


def test_fit_reports_minority_accuracy(prepared, tmp_path):
    split = redomain.split(prepared, tmp_path / "split.parquet", None)
    rows = pd.read_parquet(split)
    is_validation = rows["role"] == "val"
    is_minority = is_validation & (rows["domain"] == "red")
    domains = pd.factorize(rows["class_name"])[0]
    labels = rows[["path"]].assign(domain=(domains + is_minority) % 3)
    labels.to_csv(tmp_path / "labels.csv", index=False)
    rows["prediction"] = rows["class_name"].mask(is_minority, "bar")
    validation_rows = rows[is_validation].reset_index(drop=True)
    summary = _describe_minority(rows, validation_rows, tmp_path / "labels.csv")
    assert re.search(r"33.3% on the 6 held-out .* 100.0% on the other 12", summary)


def test_fit_suggests_equivalent_run_command(images, tmp_path, capsys):
    data = shutil.copytree(images, tmp_path / "my $images")
    changes = {"train.steps": 2, "train.lr_decay_at": [0.5, 0.75], "train.augment.flip": True}
    redomain.fit(data, tmp_path / "model", "coral+random", settings=TINY_SETTINGS | changes)
    command = shlex.split(capsys.readouterr().err.splitlines()[-1].partition(": ")[2])
    app([*command[1:], "--dry-run"], standalone_mode=False)
    listing = capsys.readouterr().out
    assert "3 of 3 trainings remain" in listing
    assert re.search(r"coral +random .*train.steps=2, .*=\(0.5, 0.75\), .*flip=True", listing)


def test_fit_resumes_and_never_overwrites_unrelated_file(images, model, tmp_path, monkeypatch):
    executed_steps = interrupt_at(monkeypatch, 30)
    with pytest.raises(KeyboardInterrupt):
        redomain.fit(
            images, tmp_path / "model", settings=CONVERGING_SETTINGS | CHECKPOINT_EVERY_STEP
        )
    assert have_equal_weights(
        model, redomain.fit(images, tmp_path / "model", settings=CONVERGING_SETTINGS)
    )
    assert executed_steps[30] == 29
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(RedomainError, match="did not write"):
        redomain.fit(images, tmp_path / "notes", settings=TINY_SETTINGS)


def test_concurrent_fits_do_not_corrupt_output(images, model, tmp_path):
    command = [sys.executable, "-m", "redomain", "fit", images, "--out", tmp_path / "model"]
    command += [f"--set={key}={value}" for key, value in CONVERGING_SETTINGS.items()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(subprocess.check_call, [command] * 2))
    assert have_equal_weights(model, tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_full_disk_prints_one_line_error_and_run_resumes(images, model, tmp_path):
    """The file size limit is above the image cache's size and below the checkpoint's."""
    command = [sys.executable, "-m", "redomain", "fit", images, "--out", tmp_path / "model"]
    command += [
        f"--set={key}={value}"
        for key, value in (CONVERGING_SETTINGS | CHECKPOINT_EVERY_STEP).items()
    ]
    result = subprocess.run(
        ["bash", "-c", 'ulimit -f 300; "$@"', "-", *command], capture_output=True, text=True
    )
    assert re.fullmatch(r"Error: .*File too large.*checkpoint.pt'", result.stderr.splitlines()[-1])
    assert have_equal_weights(
        model, redomain.fit(images, tmp_path / "model", settings=CONVERGING_SETTINGS)
    )


def test_predict_accepts_file_directory_or_manifest(model, unseen_image_directory, tmp_path):
    rows = redomain.predict(model, unseen_image_directory, tmp_path / "out.csv").set_index("path")
    assert pd.read_csv(tmp_path / "out.csv").columns.tolist() == [
        "path",
        "prediction",
        "confidence",
        "ood_score",
        "is_ood",
    ]
    assert (rows["prediction"] == rows.index.str.split("/").str[1]).mean() > 0.8
    (unseen_image_directory / "list.csv").write_text("Path\nred\\ring\\1.png\n")
    for source in ("red/ring/1.png", "list.csv"):
        row = redomain.predict(model, unseen_image_directory / source).iloc[0]
        assert row["confidence"] == pytest.approx(rows["confidence"]["red/ring/1.png"], abs=1e-5)
    with pytest.raises(RedomainError, match="is also an input"):
        redomain.predict(
            model, unseen_image_directory / "list.csv", unseen_image_directory / "list.csv"
        )


def test_predict_lists_unreadable_images_or_returns_empty_rows(model, unseen_image_directory):
    (unseen_image_directory / "a.jpg").write_text("no")
    (unseen_image_directory / "z.png").symlink_to("gone")
    with pytest.raises(RedomainError, match=r"a\.jpg \(not in a known.*z\.png \(No such file"):
        redomain.predict(model, unseen_image_directory)
    rows = redomain.predict(model, unseen_image_directory, settings={"skip_unreadable": True})
    assert rows["path"][rows["prediction"].isna()].tolist() == ["a.jpg", "z.png"]


def test_evaluate_matches_predict_and_scikit_learn(model, images, unseen_image_directory):
    for index in range(3):
        shutil.move(
            unseen_image_directory / f"red/bar/{index}.png",
            unseen_image_directory / f"red/disc/wrong {index}.png",
        )
    shutil.copy(images / "blue/bar/0.png", unseen_image_directory / "blue/bar/seen.png")
    scores, rows = (
        redomain.evaluate(model, unseen_image_directory),
        redomain.predict(model, unseen_image_directory),
    )
    domain, true_classes = (rows["path"].str.split("/").str[level] for level in (0, 1))
    correct_percent, names = 100 * (true_classes == rows["prediction"]), ["bar", "disc", "ring"]
    assert scores["accuracy"] == pytest.approx(correct_percent.mean())
    assert scores["balanced_accuracy"] == pytest.approx(
        100 * balanced_accuracy_score(true_classes, rows["prediction"])
    )
    assert scores["accuracy_by_class"] == pytest.approx(
        correct_percent.groupby(true_classes).mean().to_dict()
    )
    assert scores["accuracy_by_domain"] == pytest.approx(
        correct_percent.groupby(domain).mean().to_dict()
    )
    assert (scores["worst_domain"], scores["seen_in_training"]) == ("red", 1)
    matrix = [[scores["confusion"][a].get(b, 0) for b in names] for a in names]
    assert matrix == confusion_matrix(true_classes, rows["prediction"]).tolist()


def test_evaluate_matches_classes_by_name(model, unseen_image_directory):
    shutil.rmtree(unseen_image_directory / "red/bar")
    shutil.rmtree(unseen_image_directory / "red/disc")
    assert redomain.evaluate(model, unseen_image_directory / "red")["accuracy_by_class"].keys() == {
        "ring"
    }
    (unseen_image_directory / "blue/bar").rename(unseen_image_directory / "blue/Bar")
    with pytest.raises(RedomainError, match="'Bar' and 'bar'"):
        redomain.evaluate(model, unseen_image_directory / "blue")
    (unseen_image_directory / "blue/Bar").rename(unseen_image_directory / "blue/star")
    scores = redomain.evaluate(model, unseen_image_directory / "blue")
    assert (scores["unknown_classes"], scores["accuracy_by_class"]["star"]) == (["star"], 0)


def test_evaluate_on_directory_matches_evaluate_on_split(images, prepared, split, tmp_path):
    model = redomain.train(prepared, tmp_path / "model", split, None, "mtl", TINY_SETTINGS)
    scores = redomain.evaluate(model, prepared, split=split)
    assert redomain.evaluate(model, images / "red")["confusion"] == scores["confusion"]


@pytest.mark.parametrize(
    ("backbone", "method"),
    [
        pytest.param("resnet18", "dann", marks=pytest.mark.slow),
        ("test_vit", "erm"),
        ("small_cnn", "erm"),
        pytest.param("resnet10t", "disetg", marks=pytest.mark.slow),
        ("resnet18", "recommended"),
    ],
)
def test_exported_models_match_original_logits(images, tmp_path, backbone, method):
    settings = TINY_SETTINGS | {
        "train.backbone": backbone,
        "train.weights": "random",
        "train.steps": 2,
    }
    settings |= {"train.image_size": 48, "train.freeze_batchnorm": True, "train.lr": 1e-4}
    model = redomain.fit(images, tmp_path / "model", method, settings=settings)
    output_directory, pixels = redomain.export(model, tmp_path / "out"), torch.rand(5, 3, 48, 48)
    temperature = model_io.read_header(model)["calibration"]["temperature"]
    expected = model_io.load_model(model, CPU)(pixels).detach() / temperature

    config = json.loads((output_directory / "config.json").read_text())
    mean, std = (
        torch.tensor(config["preprocessing"][key]).view(3, 1, 1) for key in ("mean", "std")
    )
    for resize in config["preprocessing"]["resize_in_turn"][2:]:  # upscaling by `recommended`
        pixels = F.interpolate(pixels, resize["size"], mode=resize["interpolation"])
    assert pixels.shape[-1] == (64 if method == "recommended" else 48)
    inputs, session = (
        (pixels - mean) / std,
        onnxruntime.InferenceSession(output_directory / "model.onnx"),
    )
    results = [torch.tensor(session.run(None, {"images": inputs.numpy()})[0])]
    assert ("architecture" in config) == (backbone in ("resnet18", "test_vit"))
    if "architecture" in config:
        assert get_timm_name(backbone).startswith(config["architecture"])
        results.append(
            timm.create_model(f"local-dir:{output_directory}", pretrained=True).eval()(inputs)
        )
    for logits in results:
        torch.testing.assert_close(logits, expected, rtol=1e-3, atol=1e-4 / temperature)
    assert config["label_names"] == ["bar", "disc", "ring"]
    assert str(REPOSITORY).encode() not in (output_directory / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("backbone", "size"),
    [("test_vit", 32), ("test_convnext", 32), ("swinv2_cr_tiny_224", 64), ("alexnet", 64)],
)
def test_predictor_optimisations_preserve_logits(tmp_path, backbone, size):
    train = {"backbone": backbone, "image_size": size, "freeze_batchnorm": True}
    header = {"train": train, "classes": list("abc"), "domains": 1, "method": "erm", "options": {}}
    reference, pixels = model_io.build_objective(header, CPU).eval(), torch.rand(3, 3, size, size)
    model_io.save_model(tmp_path / "model", reference, header, [])
    with torch.no_grad():
        logits = Predictor(tmp_path / "model", CPU).network(pixels)
        torch.testing.assert_close(logits, reference(pixels), rtol=1e-4, atol=1e-5)


def test_export_rejects_batch_dependent_method_and_unrelated_files(images, model, tmp_path):
    with pytest.raises(RedomainError, match="mtl predicts from a whole batch"):
        redomain.export(
            redomain.fit(images, tmp_path / "mtl", "mtl", settings=TINY_SETTINGS), tmp_path / "out"
        )
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(RedomainError, match="did not write"):
        redomain.export(model, tmp_path)


class PicklePayload:
    def __reduce__(self):
        return (os.mkdir, ("sprung",))


def test_pickle_payload_is_never_executed(images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"0.weight": PicklePayload()}, "model.pth")
    with pytest.raises(RedomainError, match="is not a model file"):
        redomain.predict("model.pth", images)
    with pytest.raises(RedomainError, match="Cannot start small_cnn"):
        redomain.fit(images, "model", settings=TINY_SETTINGS | {"train.weights": "model.pth"})
    assert not Path("sprung").exists()


def test_newer_format_versions_are_rejected(images, model, prepared, split, tmp_path, monkeypatch):
    labels = redomain.labels(prepared, tmp_path / "labels", "given", split=split)
    for kind, operation in {
        "samples": lambda: redomain.split(prepared, tmp_path / "x", "red"),
        "split": lambda: redomain.train(prepared, tmp_path / "x", split),
        "labels": lambda: redomain.train(prepared, tmp_path / "x", split, labels),
        "model": lambda: redomain.predict(model, images),
    }.items():
        with monkeypatch.context() as patch, pytest.raises(RedomainError, match="newer redomain"):
            patch.setitem(headers.FORMAT_VERSIONS, kind, 0)
            operation()
