"""Near-duplicates are treated as copies, and distinct images are not."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw

import redomain
from helpers import TINY_SETTINGS, make_images, read_parquet_header, run_in_process
from redomain.artifacts import parquet
from redomain.config.settings import Split
from redomain.data.decode import decode_image
from redomain.data.near_duplicates import find_near_duplicates
from redomain.data.scan import scan_data
from redomain.data.splits import assign_roles, count_duplicates


def make_photo(seed, side=160):
    coarse = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def make_drawing(seed):
    """Mostly white, with one outline in common."""
    image, random = Image.new("RGB", (160, 160), "white"), np.random.default_rng(seed)
    draw = ImageDraw.Draw(image)
    draw.ellipse((50, 30, 110, 130), outline="black", width=3)
    draw.line(random.integers(55, 105, 8).tolist(), "black", 2)
    return image


def save(image, file, **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, **options)
    return file


def find_clusters(files):
    return find_near_duplicates([partial(decode_image, file) for file in files], ["a"] * len(files))


@pytest.mark.parametrize("make_image", [make_photo, make_drawing])
@pytest.mark.parametrize(
    ("suffix", "transform", "options"),
    [
        ("jpg", lambda image: image, {"quality": 40}),
        ("webp", lambda image: image.resize((90, 70)), {}),
        ("gif", lambda image: image.resize((400, 400)), {}),
        ("jpg", lambda image: image.crop((4, 1, 158, 156)).point(lambda v: 0.95 * v), {}),
    ],
)
def test_each_copy_matches_only_its_original(tmp_path, make_image, suffix, transform, options):
    images = [make_image(seed) for seed in range(20)]
    files = [save(image, tmp_path / f"{i}.png") for i, image in enumerate(images)]
    files += [save(transform(images[i]), tmp_path / f"{i}.{suffix}", **options) for i in range(10)]
    assert find_clusters(files) == [[i, 20 + i] for i in range(10)]


def test_large_sets_of_copies_are_merged_and_blank_images_are_not(tmp_path):
    photo = make_photo(0)
    images = [photo] * 12 + [photo.crop((3, 3, 160, 160))] * 12
    images += [Image.new("L", (40, 40), level) for level in (100, 101)]
    files = [save(image, tmp_path / f"{i}.jpg", quality=70 + i) for i, image in enumerate(images)]
    assert find_clusters(files) == [list(range(24))]


def test_demo_digits_are_distinct(tmp_path):
    assert scan_data(redomain.download("demo", tmp_path)).original_hashes == {}


def test_frames_of_one_video_share_one_role(tmp_path):
    for video in range(20):
        for frame in range(4):
            image = make_photo(video).crop((frame, frame, 150 + frame, 150 + frame))
            save(image, tmp_path / f"data/class{video % 2}/{video}-{frame}.jpg")

    def count_straddling_videos(name, **settings):
        rows = pd.read_parquet(redomain.split(tmp_path / "data", tmp_path / name, None, **settings))
        assert (rows["role"] == "val").sum() == 16
        return (rows.groupby(rows["path"].str.split("-").str[0])["role"].nunique() > 1).sum()

    assert count_straddling_videos("default") == 0
    assert count_straddling_videos("off", settings={"split.near_duplicates": False}) > 5


@pytest.fixture
def leaking_data(tmp_path, monkeypatch):
    """The target red is blue saved again as JPEG, and has a class of its own."""
    monkeypatch.chdir(tmp_path)
    data = make_images(tmp_path / "data", domains=["blue", "green"])
    for file in list(data.glob("blue/*/*")):
        save(Image.open(file), data / "red" / file.parent.name / f"{file.stem}.jpg", quality=90)
    save(make_photo(0), data / "red/star/0.png")
    return data


def test_findings_and_table_report_excluded_images(leaking_data):
    settings = TINY_SETTINGS | {
        "data": str(leaking_data),
        "methods": "erm+given",
        "targets": "red",
        "seeds": "0,1",
    }
    first, second = run_in_process(settings).list_runs("table1")
    roles = pd.read_parquet(first.split_job.output).groupby("domain")["role"].agg(set)
    assert roles.to_dict() == {"blue": {"unused"}, "green": {"train", "val"}, "red": {"test"}}
    (findings,) = map(pd.read_csv, leaking_data.glob("prepared/*/findings.csv"))
    assert findings["finding"].str.startswith("near-duplicates, each").sum() == 30

    scores = json.loads((file := leaking_data.parent / second.evaluate_job.output).read_text())
    file.write_text(json.dumps(scores | {"versions": scores["versions"] | {"torch": "0.1"}}))
    text = redomain.table(settings=settings)
    assert "group mates of the target's: 30 for red." in text
    assert "Source domains left out whole, as copies or group mates of the target: blue for" in text
    assert "Classes that only the target has, which count as misses: star for red." in text
    assert "The runs differ in library versions: torch 0.1 and" in text


def test_labels_and_domain_datasets_exclude_near_duplicates_of_target(leaking_data):
    file = redomain.labels(leaking_data, "labels.parquet", "random", exclude="red")
    fitted = pd.read_parquet(file).groupby("given_domain")["fitted"].sum()
    assert fitted.to_dict() == {"blue": 0, "green": 30}
    assert sum(map(len, redomain.domain_datasets(file, leaking_data, target="red"))) == 30


def test_cache_without_original_sha256_gives_same_split(leaking_data):
    prepared = redomain.prepare(leaking_data, "prepared", TINY_SETTINGS | {"train.image_size": 56})
    rows, header = parquet.read_table(prepared / "samples.parquet", "samples")
    parquet.write_table(
        prepared / "samples.parquet", "samples", rows.drop(columns="original_sha256"), header
    )
    counts = read_parquet_header(redomain.split(prepared, "split.parquet", "red"))[
        "duplicate_counts"
    ]
    assert counts["excluded"] == 30


def test_near_duplicate_in_target_changes_source_fingerprint(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    save(make_photo(0), data / "red/bar/new.jpg")
    assert scan_data(data).compute_source_fingerprint("red") == scan_data(
        images
    ).compute_source_fingerprint("red")
    save(Image.open(data / "blue/bar/0.png"), data / "red/bar/new.jpg", quality=90)
    assert scan_data(data).compute_source_fingerprint("red") != scan_data(
        images
    ).compute_source_fingerprint("red")


def test_benchmark_split_is_kept_and_its_leaks_are_counted():
    samples = pd.DataFrame({"domain": list("aaaab"), "class_name": "x", "group": None})
    samples["sha256"], samples["original_sha256"] = list("01234"), list("00232")
    is_target, is_val = np.arange(5) == 4, np.arange(5) == 1
    roles = assign_roles(samples, is_target, 0, Split("official"), is_val, is_benchmark=True)
    assert roles.tolist() == ["train", "val", "train", "train", "test"]
    counts = count_duplicates(samples.assign(role=roles), is_target)
    assert counts == {"excluded": 0, "grouped": 0, "leaked": 2}


def test_csv_listing_target_is_rejected_unless_it_repeats_given_domains(prepared, split, tmp_path):
    rows, file = pd.read_parquet(split), tmp_path / "mine.csv"

    def adopt(labels):
        labels.to_csv(file, index=False)
        out = redomain.labels(prepared, tmp_path / "out", file, split=split, overwrite=True)
        return pd.read_parquet(out)

    own = pd.DataFrame({"path": rows["path"], "domain": np.arange(len(rows)) % 2})
    with pytest.raises(redomain.RedomainError, match=r"lists images of the target 'red'.*remove"):
        adopt(own)
    for labels in (
        own[rows["role"] != "test"],
        own.assign(fitted=rows["role"] != "test"),
        rows[["path", "domain"]],
    ):
        assert len(adopt(labels)) == 60


def test_small_defect_separates_two_classes_and_grayscale_does_not(tmp_path):
    photo, defective = make_photo(0), make_photo(0)
    ImageDraw.Draw(defective).rectangle((70, 70, 75, 75), "black")
    images = [photo, defective, photo.convert("L")]
    readers = [partial(decode_image, save(x, tmp_path / f"{i}.png")) for i, x in enumerate(images)]
    assert find_near_duplicates(readers, ["good", "defective", "good"]) == [[0, 2]]


def test_exclusion_follows_groups_of_near_duplicates_of_target(leaking_data):
    paths = sorted(file.relative_to(leaking_data) for file in leaking_data.glob("*/*/*"))
    rows = pd.DataFrame(
        [(str(p), *p.parts[:2]) for p in paths], columns=["path", "domain", "class_name"]
    )
    rows["group"] = rows["path"].map({"blue/bar/0.png": "pair", "green/bar/0.png": "pair"})
    rows.to_csv(manifest := leaking_data / "manifest.csv", index=False)
    labels = redomain.labels(manifest, "labels.parquet", "random", exclude="red")
    roles = pd.read_parquet(redomain.split(manifest, "split.parquet", "red"))["role"]
    assert pd.read_parquet(labels)["fitted"].sum() == roles.isin(["train", "val"]).sum() == 29
    assert sum(map(len, redomain.domain_datasets(labels, manifest, target="red"))) == 29
