"""Reading directory layouts, manifests and image formats."""

import os
import shutil
import struct
import time

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps

import redomain
from helpers import make_images
from redomain import RedomainError
from redomain.artifacts import hashing
from redomain.data.decode import decode_image
from redomain.data.scan import scan_data
from redomain.utils.csv_writer import format_frame


@pytest.fixture
def root(images, tmp_path):
    return shutil.copytree(images, tmp_path / "data")


def test_scan_ignores_metadata_files_and_symlink_loops(images, root):
    for ignored_path in (
        ".DS_Store",
        "README.md",
        "red/bar/._1.png",
        "__MACOSX/a.png",
        "red/.old/a.png",
    ):
        (root / ignored_path).parent.mkdir(exist_ok=True)
        (root / ignored_path).write_text("junk")
    (root / "empty").mkdir()
    (root / "red/loop").symlink_to(root)
    assert scan_data(root).samples == scan_data(images).samples


def test_scan_ignores_wrapper_directories(images, tmp_path):
    for domain in images.iterdir():
        shutil.copytree(domain, tmp_path / "all" / domain.name / "images")
    assert [row[1:] for row in scan_data(tmp_path).samples] == [
        row[1:] for row in scan_data(images).samples
    ]


def test_directory_without_domains_is_prepared(images, tmp_path):
    samples = pd.read_parquet(redomain.prepare(images / "red", tmp_path) / "samples.parquet")
    assert samples["domain"].isna().all()
    assert samples.loc[0, ["path", "class_name", "width", "height"]].tolist() == [
        "bar/0.png",
        "bar",
        40,
        32,
    ]


@pytest.mark.parametrize(
    ("extra_path", "message"),
    [("red/a.png", "red/a.png lies at another"), ("red/Bar /a.png", "'Bar ' and 'bar'")],
)
def test_ambiguous_layout_is_rejected(root, extra_path, message):
    (root / extra_path).parent.mkdir(exist_ok=True)
    shutil.copy(root / "red/bar/0.png", root / extra_path)
    with pytest.raises(RedomainError, match=message):
        scan_data(root)


def test_unreadable_images_are_all_listed_and_nothing_is_written(root, tmp_path):
    (root / "red/bar/1.png").write_text("not an image")
    os.truncate(root / "blue/ring/2.png", 200)
    with pytest.raises(RedomainError, match=r"blue/ring/2\.png \(damaged\), red/bar/1\.png"):
        redomain.prepare(root, tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == []


def test_cache_rows_match_decoded_images(tmp_path):
    root = make_images(tmp_path / "data", per_class=120)  # enough for several processes
    prepared = redomain.prepare(root, tmp_path / "out", {"train.image_size": 28})
    paths = pd.read_parquet(prepared / "samples.parquet")["path"]
    assert (
        np.load(prepared / "pixels.npy") == [decode_image(root / path, 32)[0] for path in paths]
    ).all()


def test_hash_cache_skips_unchanged_files_and_detects_edit_with_same_mtime(root, monkeypatch):
    time.sleep(1.1)  # exceed the file timestamp resolution
    before, hashed_paths, hash_file = scan_data(root), [], hashing.hash_file
    monkeypatch.setattr(
        hashing, "hash_file", lambda path: hashed_paths.append(path) or hash_file(path)
    )
    assert (scan_data(root), hashed_paths) == (before, [])

    file = root / "red/bar/0.png"
    stat = file.stat()
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert scan_data(root).fingerprint != before.fingerprint
    assert hashed_paths == [str(file)]


@pytest.mark.parametrize(
    "save_manifest",
    [
        lambda rows, file: rows.to_csv(file, index=False),
        lambda rows, file: rows[::-1].to_csv(file, index=False, sep="\t"),
        lambda rows, file: rows.rename(columns=str.upper).to_csv(
            file, index=False, sep=";", encoding="utf-8-sig", lineterminator="\r\n\r\n"
        ),
        lambda rows, file: rows.assign(path=rows["path"].str.replace("/", "\\")).to_csv(file),
        lambda rows, file: rows.assign(path=f"{file.parent}/" + rows["path"]).to_csv(file),
    ],
)
def test_manifest_samples_match_directory_scan(root, save_manifest):
    save_manifest(pd.DataFrame(scan_data(root).samples), root / "list.csv")
    assert scan_data(root / "list.csv").samples == scan_data(root).samples


def test_parquet_manifest_samples_match_directory_scan(root):
    pd.DataFrame(scan_data(root).samples).to_parquet(root / "list.parquet")
    assert scan_data(root / "list.parquet").samples == scan_data(root).samples


def test_class_names_are_parsed_as_strings(root):
    (root / "list.csv").write_text("path,class_name\nred/bar/0.png,NA\nred/bar/1.png,007\n")
    assert [row.class_name for row in scan_data(root / "list.csv").samples] == ["007", "NA"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,site\nred/bar/0.png,a\n", "columns.class_name=COLUMN"),
        ("path,class_name,split\nred/bar/0.png,a,fold3\n", "'fold3' in the column split"),
        ("path,class_name,split\nred/bar/0.png,a,0\nred/bar/1.png,b,1\n", "could be val or test"),
        ("path,class_name,domain\nred/bar/0.png,a,x\nred/bar/1.png,b,\n", "no domain in the row"),
        ("path,class_name\nred/bar/0.png,a\nred/bar/x.png,b\n", "do not exist: red/bar/x.png"),
        ("path,class_name\nred/bar/0.png,a\n./red/bar/0.png,b\n", "more than once"),
        ("path,class_name\nred/bar/0.png,\n", "No row of .* has a class"),
        ("", "path,class_name"),
        ('path,class_name\nred/bar/0.png,"a\nred/bar/1.png,b\n', "unexpected end of data"),
        ("path,class_name\nred/bar/0.png,a,b\n", "header"),
        ("path,class_name,domain\nred/bar/0.png,a,x\nred/bar/1.png,b,X\n", "domains 'X' and 'x'"),
    ],
)
def test_invalid_manifest_is_rejected_with_cause(root, text, message):
    (root / "list.csv").write_text(text)
    with pytest.raises(RedomainError, match=message):
        scan_data(root / "list.csv")


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "clear.png", 255),
        (Image.new("L", (9, 9), 100), "gray.bmp", 100),
        (Image.new("I;16", (9, 9), 100 * 257), "deep.png", 100),
        (Image.new("F", (9, 9), 100 / 255), "float.tiff", 100),
        (Image.new("I;16B", (9, 9), 100 * 257), "deep.tiff", 100),
        (Image.new("I", (9, 9), 100), "wide.tiff", 100),
        (Image.new("F", (9, 9), 100 * 257), "bright.tiff", 100),
        (Image.new("LA", (9, 9), (0, 155)), "half.png", 100),
        (Image.new("CMYK", (9, 9), (0, 0, 0, 155)), "print.tiff", 100),
    ],
)
def test_decoding_preserves_colour(tmp_path, image, name, colour):
    image.save(tmp_path / name)
    assert (decode_image(tmp_path / name, 4)[0] == np.full((4, 4, 3), colour)).all()


@pytest.mark.parametrize("name", ["turned.png", "turned.tiff", "turned.webp"])
def test_decoding_applies_exif_rotation(images, tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    rotated = Image.open(images / "red/bar/0.png").rotate(90, expand=True)
    rotated.save(tmp_path / name, exif=exif, lossless=True)
    pixels, size = decode_image(tmp_path / name, 16)
    assert size == (40, 32)
    assert (pixels == decode_image(images / "red/bar/0.png", 16)[0]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_despite_mistyped_tag(images, tmp_path, orientation):
    def save_with_tags(name, *tags):
        entries = [struct.pack("<HHII", 0x0112, 3, 1, orientation), *tags]
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)
        Image.open(images / "red/bar/0.png").save(tmp_path / name, exif=exif)
        return tmp_path / name

    ImageOps.exif_transpose(Image.open(save_with_tags("clean.jpg"))).save(tmp_path / "upright.png")
    mistyped_file = save_with_tags("odd.jpg", struct.pack("<HHI4s", 0x011A, 2, 3, b"72"))
    (actual, size), expected = (
        decode_image(mistyped_file, 32),
        decode_image(tmp_path / "upright.png", 32),
    )
    assert (actual == expected[0]).all() and size == expected[1]


def test_trailing_delimiter_does_not_shift_columns(root):
    (root / "list.csv").write_text("path,class_name\nred/bar/0.png,a,\nred/bar/1.png,b,\n")
    assert [row.class_name for row in scan_data(root / "list.csv").samples] == ["a", "b"]


def test_split_directories_are_not_domains_and_results_are_not_classes(root):
    for domain, split_name in {"blue": "train", "green": "val", "red": "test"}.items():
        (root / domain).rename(root / split_name)
    (root / "results/.state").mkdir(parents=True)
    shutil.copy(root / "val/bar/0.png", root / "results/figure3.png")
    assert (len(scan_data(root).samples), scan_data(root).samples_by_domain) == (90, {})


def test_manifest_paths_may_be_escaped_for_spreadsheets(images, tmp_path):
    shutil.copytree(images / "red", tmp_path / "@site")
    expected = ["@site/bar/0.png", "@site/disc/0.png"]
    rows = pd.DataFrame({"path": expected, "class_name": ["bar", "disc"]})
    (tmp_path / "list.csv").write_text(format_frame(rows))
    assert [sample.path for sample in scan_data(tmp_path / "list.csv").samples] == expected
