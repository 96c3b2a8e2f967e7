"""Duplicates, groups, unreadable files, limits, and data without domains."""

import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import redomain
from helpers import TINY_SETTINGS, make_images, read_parquet_header
from redomain import RedomainError
from redomain.data import limits
from redomain.data.decode import decode_image
from redomain.data.image_cache import open_cached_images
from redomain.data.scan import scan_data
from redomain.engine import model_io
from redomain.labellers import style

SKIP_UNREADABLE = {"skip_unreadable": True}


@pytest.fixture
def root(images, tmp_path):
    return shutil.copytree(images, tmp_path / "data")


name_strategy = st.text("ab 'é\"${}%*-,;#&", min_size=1, max_size=5)


def make_unique_names_strategy(max_count):
    return st.lists(name_strategy, min_size=2, max_size=max_count, unique_by=str.strip)


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    make_unique_names_strategy(3),
    make_unique_names_strategy(3),
    st.lists(name_strategy, min_size=1, max_size=2, unique=True),
    st.data(),
)
def test_scan_finds_each_image_once(tmp_path_factory, domains, classes, files, data):
    root, expected = tmp_path_factory.mktemp("tree"), set()
    for index, domain in enumerate(domains):
        wrapper = data.draw(st.sampled_from(["", "images/"]))
        for name in classes[: data.draw(st.integers(1, 3)) if index else None]:
            (directory := root / f"{domain}/{wrapper}{name}").mkdir(parents=True)
            for file in files:
                image = directory / (file + data.draw(st.sampled_from([".jpg", ".PNG", ".Tif"])))
                image.write_text(str(image))
                expected.add((image.relative_to(root).as_posix(), name, domain))
            ignored_names = [
                "Thumbs.db",
                ".DS_Store",
                "._a.jpg",
                "README",
                ".ipynb_checkpoints/a.png",
                "empty/.keep",
            ]
            (ignored_file := directory / data.draw(st.sampled_from(ignored_names))).parent.mkdir(
                exist_ok=True
            )
            ignored_file.write_text("junk")
    scan = scan_data(root)
    assert sorted(row[:3] for row in scan.samples) == sorted(expected)
    assert scan.ignored_files == []


def test_images_are_detected_by_content_regardless_of_extension(images, root, tmp_path, capsys):
    for index, name in enumerate(["0", "1.dat", "2.JPG"]):
        (root / f"red/bar/{index}.png").rename(root / "red/bar" / name)
    (root / "red/bar/clip.mp4").write_text("not an image")
    actual, expected = (
        redomain.prepare(data, tmp_path / f"{data.name} ready", TINY_SETTINGS)
        for data in (root, images)
    )
    assert (np.load(actual / "pixels.npy") == np.load(expected / "pixels.npy")).all()
    assert "passed over: red/bar/clip.mp4" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.png", "a.webp", "a.bmp", "a.tiff", "a.gif", "a.jpg"])
def test_image_formats_decode_to_same_pixels(images, tmp_path, name):
    original = Image.open(images / "red/bar/0.png").quantize(64).convert("RGB")
    original.save(tmp_path / "clean.png")
    original.save(tmp_path / name, lossless=True, quality=100, subsampling=0)
    actual, expected = (
        decode_image(tmp_path / file_name, 32)[0].astype(int) for file_name in (name, "clean.png")
    )
    assert abs(actual - expected).max() <= (4 if name == "a.jpg" else 0)


def test_broken_symlink_error_names_path(root):
    (root / "yellow").symlink_to("unmounted")
    with pytest.raises(RedomainError, match="yellow"):
        scan_data(root)


def test_non_utf8_file_name_error_names_path(root):
    (root / "red/bar/0.png").rename(root / "red/bar" / os.fsdecode(b"caf\xe9.png"))
    with pytest.raises(RedomainError, match=r"caf.*not UTF-8"):
        scan_data(root)


def test_duplicates_are_reported(root, tmp_path, capsys):
    shutil.copy(root / "blue/bar/0.png", root / "red/bar/=copy.png")
    shutil.copy(root / "blue/bar/1.png", root / "red/ring/other.png")
    findings = pd.read_csv(redomain.prepare(root, tmp_path / "out") / "findings.csv")
    assert findings["detail"].tolist() == ["same as blue/bar/0.png", "same as blue/bar/1.png"]
    assert "in another class: red/ring/other.png" in capsys.readouterr().err


def test_skipped_images_are_recorded_and_cache_rows_stay_aligned(images, root, tmp_path):
    (root / "blue/bar/00.png").write_text("not an image")
    (root / "green/bar/00.png").symlink_to("gone")
    prepared = redomain.prepare(root, tmp_path / "ready", TINY_SETTINGS | SKIP_UNREADABLE)
    paths = pd.read_parquet(prepared / "samples.parquet")["path"]
    pixels = open_cached_images(prepared, paths).read(np.arange(90))
    assert (pixels == [decode_image(images / path, 28)[0] for path in paths]).all()
    with pytest.raises(RedomainError, match="2 of the images"):
        redomain.prepare(root, prepared, TINY_SETTINGS)

    skipped = ["blue/bar/00.png", "green/bar/00.png"]
    model = redomain.fit(root, tmp_path / "model", settings=TINY_SETTINGS | SKIP_UNREADABLE)
    labels = redomain.labels(
        root, tmp_path / "labels", "random", settings=TINY_SETTINGS | SKIP_UNREADABLE
    )
    scores = redomain.evaluate(model, root, settings=SKIP_UNREADABLE)
    for header in (model_io.read_header(model), read_parquet_header(labels), scores):
        assert list(header["skipped"]) == skipped
    assert len(pd.read_parquet(labels)) == scores["images"] == 90


def test_group_is_not_split_across_roles(root, tmp_path):
    rows = pd.DataFrame(scan_data(root).samples)[["path", "class_name", "domain"]]
    rows["Group"] = [f"{index // 2:03}" for index in range(90)]
    rows.loc[[0, 1, 89], "Group"], rows.loc[[10, 11], "Group"] = "shared", ""
    rows.to_csv(root / "list.csv", index=False)
    roles = pd.read_parquet(redomain.split(root / "list.csv", tmp_path / "split", "red"))
    assert roles["role"][:2].tolist() == ["unused"] * 2
    assert roles[2:].groupby("group")["role"].nunique().max() == 1
    assert 10 <= roles["role"].eq("val").sum() <= 12


def test_fit_handles_missing_class_and_single_image_class(root, tmp_path):
    shutil.rmtree(root / "blue/bar")
    (root / "green/arc").mkdir()
    shutil.move(root / "green/ring/0.png", root / "green/arc")
    model = redomain.fit(
        root, tmp_path / "model", "htcl+given", settings=TINY_SETTINGS | {"train.steps": 60}
    )
    assert model_io.read_header(model)["classes"] == ["arc", "bar", "disc", "ring"]
    assert redomain.evaluate(model, root / "blue")["accuracy"] > 80


@pytest.mark.parametrize("kind", limits.MAX_COUNTS)
def test_data_over_limit_is_rejected_before_hashing(root, monkeypatch, kind):
    pd.DataFrame(scan_data(root).samples).to_csv(root / "list.csv")
    monkeypatch.setitem(limits.MAX_COUNTS, kind, 2)
    monkeypatch.setattr("redomain.data.scan.hash_files_cached", None)
    for data in (root, root / "list.csv"):
        with pytest.raises(RedomainError, match=f"more than 2 {kind}"):
            scan_data(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 90_000])
def test_oversized_image_is_rejected_from_header(root, tmp_path, side):
    content = bytearray((file := root / "red/bar/0.png").read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    file.write_bytes(content)
    with pytest.raises(RedomainError, match=r"0\.png \(over the limit of 250 megapixels"):
        redomain.prepare(root, tmp_path / "out")


def make_pooled_images(directory, **options):
    """Write a class/image layout, with all colour domains pooled."""
    for file in make_images(directory / "made", **options).rglob("*.png"):
        domain, shape, name = file.parts[-3:]
        (directory / "pooled" / shape).mkdir(parents=True, exist_ok=True)
        file.rename(directory / "pooled" / shape / f"{domain}{name}")
    return directory / "pooled"


def test_style_assigns_images_outside_fitted_subsample(tmp_path, monkeypatch):
    monkeypatch.setattr(style, "_MAX_FITTED_IMAGES", 150)
    rows = pd.read_parquet(
        redomain.labels(
            make_pooled_images(tmp_path, per_class=30),
            tmp_path / "l",
            domains=3,
            settings=TINY_SETTINGS,
        )
    )
    colours = rows["path"].str.extract("/([a-z]+)")[0]
    assert pd.crosstab(colours, rows["domain"]).max(axis=1).sum() > 0.9 * 270


@pytest.mark.slow
def test_discovered_domains_only_define_folds(tmp_path):
    data = make_pooled_images(tmp_path, per_class=20)
    text = redomain.run(
        data,
        tmp_path,
        methods="coral",
        targets="fold_1",
        seeds=[0],
        settings=TINY_SETTINGS | {"domains": 3},
    )
    assert "discovered 3, only to define the folds" in text
    folds, source_labels = (
        pd.read_parquet(next(tmp_path.glob(f"results/labels/*-{name}-*")))
        for name in ("folds", "s0")
    )
    (split,) = map(pd.read_parquet, tmp_path.glob("results/splits/*"))
    held_out = set(folds["path"][folds["domain"] == 1])
    assert set(split["path"][split["role"] == "test"]) == held_out
    assert held_out.isdisjoint(source_labels["path"])
    assert split["domain"].isna().all() and source_labels["given_domain"].isna().all()
    assert pd.read_csv(tmp_path / "results/runs.csv")["labeller"].tolist() == ["style"]
    assert redomain.clean(tmp_path) == {}


@pytest.mark.slow
def test_single_domain_without_structure_uses_and_reports_random_fold(tmp_path):
    data = make_images(tmp_path / "data", domains=["red"])
    (data / "red/bar/x.png").write_text("broken")
    text = redomain.run(
        data, tmp_path, methods="erm", seeds=[0], settings=TINY_SETTINGS | SKIP_UNREADABLE
    )
    assert "only one domain, and none were discovered. fold_0 is a random fifth" in text
    assert "Unreadable, and skipped: red/bar/x.png" in text
    assert Path(tmp_path, "results/report.html").exists()


def test_discovered_folds_and_excluded_domains_respect_groups(root, tmp_path):
    rows = pd.DataFrame(scan_data(root).samples).assign(group=np.arange(90) % 30 // 2)
    rows.drop(columns="domain").to_csv(root / "pooled.csv")
    folds = redomain.labels(root / "pooled.csv", tmp_path / "folds", "random", domains=3)
    split = redomain.split(root / "pooled.csv", tmp_path / "split", "fold_0", folds=folds)
    roles = pd.read_parquet(split)
    assert set(roles["role"]) == {"train", "val", "test"}
    assert roles.groupby("group")["role"].nunique().max() == 1

    rows.assign(group=["shared", *[""] * 88, "shared"]).to_csv(root / "list.csv")
    labels = redomain.labels(root / "list.csv", tmp_path / "labels", "random", exclude="red")
    assert pd.read_parquet(labels)["fitted"].tolist() == [False] + [True] * 59
