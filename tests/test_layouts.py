"""Datasets as they are published: split directories, tables of labels, and given splits."""

import json
import random
import shutil
import subprocess
import sys
import unicodedata

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import redomain
from helpers import TINY_SETTINGS
from redomain import RedomainError
from redomain.config.settings import Columns, resolve_settings
from redomain.data.dataset import Dataset
from redomain.data.scan import scan_data
from redomain.engine import model_io
from redomain.planning.folds import resolve_targets
from redomain.planning.plan import Plan
from redomain.utils.csv_writer import format_records


def write_files(root, paths, tables=None):
    """Write placeholder images at the space-separated `paths`. Scanning does not decode them."""
    for path, text in ({path: path for path in paths.split()} | (tables or {})).items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return root


def read_labels(data, **columns):
    """Return `class[@domain][:split]` for each image, in the order of the paths."""
    scan = scan_data(data, columns=Columns(**columns))
    rows = sorted(zip(scan.samples, scan.splits or [""] * len(scan.samples), strict=True))
    labels = (
        f"{row.class_name}@{row.domain or ''}".rstrip("@") + f":{split}" for row, split in rows
    )
    return " ".join(label.rstrip(":") for label in labels)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("Testing/a/1.jpg Training/a/1.jpg Training/b/1.jpg", "a:test a:train b:train"),
        ("TrainSet/a/1.jpg TrainSet/b/1.jpg val2017/b/1.jpg", "a:train b:train b:val"),
        ("a/test/1.jpg a/train/1.jpg b/train/1.jpg", "a:test a:train b:train"),
        ("x/test/a/1.jpg x/train/a/1.jpg y/train/b/1.jpg", "a@x:test a@x:train b@y:train"),
        ("test/a/1.jpg train/x/a/1.jpg train/y/b/1.jpg", "a:test a@x:train b@y:train"),
        ("x_test/a/1.jpg x_train/a/1.jpg y_train/b/1.jpg", "a@x:test a@x:train b@y:train"),
        ("a/1.jpg b/1.jpg test/a/1.jpg", "a:train b:train a:test"),
        ("s_pred/s_pred/1.jpg s_test/s_test/a/1.jpg s_train/s_train/b/1.jpg", "a:test b:train"),
        ("cover.png test/1.jpg train/a/1.jpg train/b/1.jpg", "a b"),
        ("x/full/a/1.jpg x/train/a/1.jpg x/crossval/b/1.jpg", "b@x:val a@x:train"),
        # Here the split names are classes or domains.
        ("train/bus/1.jpg train/train/1.jpg val/train/1.jpg", "bus:train train:train train:val"),
        ("x/car/1.jpg x/test_tube/1.jpg y/train/1.jpg", "car@x test_tube@x train@y"),
        ("test_north/a/1.jpg test_south/b/1.jpg", "a@test_north b@test_south"),
        (".22/1.jpg 22/1.jpg -1/1.jpg", "-1 .22 22"),
    ],
)
def test_directory_layouts(tmp_path, paths, expected):
    assert read_labels(write_files(tmp_path, paths)) == expected


@pytest.mark.parametrize(
    ("paths", "tables", "expected"),
    [
        (  # Kaggle: the unlabelled test images reuse the identifiers
            "test/1.jpg train/1.jpg train/2.jpg train/3.jpg",
            {"labels.csv": "id,breed\n1,a\n2,b\n3,b", "sample_submission.csv": "id,label\n1,c"},
            "a b b",
        ),
        (
            "images/1.jpg images/2.jpg images/3.jpg",
            {"train.csv": "image_id,label\n1,a\n2,b", "val.csv": "image_id,label\n3,a"},
            "a:train b:train a:val",
        ),
        (  # Hugging Face
            "test/1.jpg train/1.jpg",
            {
                "test/metadata.jsonl": '{"file_name": "1.jpg", "label": 0}',
                "train/metadata.jsonl": '{"file_name": "1.jpg", "label": 1}',
            },
            "0:test 1:train",
        ),
        (
            "x/a/1.jpg y/b/1.jpg",
            {"metadata.csv": "file_name,label\nx/a/1.jpg,0\ny/b/1.jpg,1"},
            "a@x b@y",
        ),
        (  # Roboflow
            "train/1.jpg train/2.jpg valid/1.jpg",
            {
                "train/_classes.csv": "filename, Cat, Dog\n1.jpg, 0, 1\n2.jpg, 0, 0",
                "valid/_classes.csv": "filename, Cat, Dog\n1.jpg, 1, 0",
            },
            "Dog:train Cat:val",
        ),
        (  # DomainNet
            "x/a/1.jpg x/b/1.jpg y/a/1.jpg",
            {"x_train.txt": "x/a/1.jpg 0", "x_test.txt": "x/b/1.jpg 1"},
            "a@x:train b@x:test a@y:train",
        ),
        ("a/1.jpg b/1.jpg b/2.jpg", {"meta/test.txt": "b/2"}, "a:train b:train b:test"),
        ("a/1.jpg b/1.jpg b/2.jpg", {"test.csv": "file\n2.jpg"}, "a:train b:train b:test"),
        (
            "1.jpg 2.jpg 3.jpg",
            {"train.csv": "id,label,age\n1,a,5\n2,b,6", "test.csv": "id,label,age\n3,,7"},
            "a b",
        ),
        ("a/1.jpg b/1.jpg", {"labels.csv": "path,domain\na/1.jpg,0\nb/1.jpg,1"}, "a b"),
        ("a/1.jpg b/1.jpg", {"mine.csv": "path,class_name\na/1.jpg,c\nb/1.jpg,d"}, "a b"),
    ],
)
def test_tables_in_a_directory(tmp_path, paths, tables, expected):
    assert read_labels(write_files(tmp_path, paths, tables)) == expected


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({}, "No directory in .* names a class"),
        ({"train/_annotations.coco.json": '{"annotations": [{"bbox": []}]}'}, "detection"),
        ({"train/labels/1.txt": "0 0.5 0.5 0.1 0.1"}, "detection"),
        ({"train/1.xml": "<object><bndbox>"}, "detection"),
        ({"train/_annotations.csv": "filename,class,xmin\n1.jpg,a,3"}, "detection"),
        ({"train/metadata.jsonl": '{"file_name": "1.jpg", "objects": {}}'}, "detection"),
        ({"train/_classes.csv": "filename,a,b\n1.jpg,1,1"}, "multi-label"),
        ({"train/metadata.csv": "file_name,text\n1.jpg,a dog"}, "are: file_name, text"),
    ],
)
def test_data_without_classes_is_rejected_with_cause(tmp_path, tables, message):
    with pytest.raises(RedomainError, match=message):
        scan_data(write_files(tmp_path, "train/1.jpg test/2.jpg", tables))


def test_unclear_metadata_needs_column_settings(tmp_path):
    table = "img_id,img_filename,y,split,place\n1,p/1.jpg,1,0,0\n2,p/2.jpg,0,1,1\n3,q/3.jpg,1,2,1"
    root = write_files(tmp_path, "p/1.jpg p/2.jpg q/3.jpg", {"metadata.csv": table})
    with pytest.raises(RedomainError, match=r"img_filename, y, split, place.*columns\.class_name"):
        scan_data(root)
    assert read_labels(root, class_name="y", domain="place") == "1@0:train 0@1:val 1@1:test"
    assert read_labels(root, path="{img_id}.jpg", class_name="y", split="none") == "1 0 1"
    assert read_labels(root, class_name="directory") == "p:train p:val q:test"
    assert read_labels(root, path="none") == "p p q"


def test_list_takes_class_names_and_domains_from_its_paths(tmp_path):
    tables = {"Real World/a/1.jpg": "", "list.txt": "/old/Real World/a/1.jpg 0\nArt/b/1.jpg 1\n"}
    assert read_labels(write_files(tmp_path, "Art/b/1.jpg", tables) / "list.txt") == (
        "b@Art a@Real World"
    )


def test_embedded_images_are_extracted_with_their_class_names(tmp_path):
    features = {"info": {"features": {"label": {"names": ["cat", "dog"]}}}}
    for split, labels in {"train": [1, 0], "test": [1, -1]}.items():
        images = [{"bytes": f"{split}{label}".encode(), "path": "../a.jpg"} for label in labels]
        table = pa.table(
            {"image": images, "label": labels}, metadata={"huggingface": json.dumps(features)}
        )
        pq.write_table(table, tmp_path / f"{split}-00000-of-00001.parquet")
    assert read_labels(tmp_path) == "dog:test dog:train cat:train"
    scan = scan_data(tmp_path)
    contents = [(scan.root / row.path).read_text() for row in scan.samples]
    assert contents == ["train0", "test1", "train1"]


def test_parquet_index_and_binary_column(tmp_path):
    rows = pd.DataFrame({"path": ["1.jpg", "2.jpg"], "class_name": [3, 4], "content": b"\xff"})
    rows.set_index("path").to_parquet(write_files(tmp_path, "1.jpg 2.jpg") / "list.parquet")
    assert read_labels(tmp_path / "list.parquet") == "3 4"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("preamble", ["", "sep=;\r\n", "Images, 2026;;\r\n;;\r\n"])
def test_spreadsheet_exports_match_the_clean_file(tmp_path, encoding, preamble):
    file = write_files(tmp_path, "é.jpg 2.jpg") / "list.csv"
    file.write_bytes(f"{preamble}Path;Class Name;\r\né.jpg;café;\r\n2.jpg;€,1;".encode(encoding))
    assert read_labels(file) == "€,1 café"


def test_spellings_of_class_names(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é")
    root = write_files(tmp_path / "1", f"x/é/1.jpg y/{decomposed}/1.jpg y/A/1.jpg y/a/1.jpg")
    assert read_labels(root) == "é@x A@y a@y é@y"
    with pytest.raises(RedomainError, match="'Dog' and 'dog'"):
        scan_data(write_files(tmp_path / "2", "train/Dog/1.jpg test/dog/1.jpg"))
    assert format_records(["a"], [{"a": "-1"}, {"a": "-1+A1"}]) == "a\n-1\n'-1+A1\n"


def test_summary_lists_used_and_unused_inputs(tmp_path, capsys):
    table = "path,class_name,split,site\n1.jpg,a,train,x\n2.jpg,b,test,y\n3.jpg,,train,x"
    tables = {"metadata.csv": table, "stats.json": "{}"}
    Dataset(write_files(tmp_path, "1.jpg 2.jpg 3.jpg .NET/4.jpg", tables)).log_summary()
    output = capsys.readouterr().err
    for expected in (
        ": 2 images",
        "classes (2): a (1), b (1)",
        "splits (2): test (1), train (1)",
        "kept as metadata: site",
        "not used: stats.json",
        "rows without a class (1): 3.jpg",
        "(1): .NET",
    ):
        assert expected in output


def test_targets_may_contain_commas():
    valid_targets = ["Paris, France", "Paris", "Rome", "Paris,Rome"]
    assert resolve_targets(["Paris", "France", "Rome"], valid_targets) == ["Paris, France", "Rome"]
    assert resolve_targets(["Paris", "Rome"], valid_targets) == ["Paris", "Rome"]
    assert resolve_targets(["Paris,Rome"], valid_targets) == ["Paris,Rome"]
    with pytest.raises(RedomainError, match="Unknown target 'France'"):
        resolve_targets(["France"], valid_targets)


@pytest.fixture
def manifest(images, tmp_path):
    """A manifest with random splits, whose first test image has a copy among the training rows."""
    root = shutil.copytree(images, tmp_path / "data")
    rows = pd.DataFrame(scan_data(root).samples)[["path", "class_name", "domain"]]
    rows["split"] = random.Random(0).choices(["train", "val", "test"], [3, 1, 1], k=len(rows))
    original = rows[rows["split"] == "test"].iloc[0]
    shutil.copy(root / original["path"], root / "copy.png")
    rows.loc[len(rows)] = ["copy.png", original["class_name"], original["domain"], "train"]
    rows.rename(columns={"domain": "colour"}).to_csv(root / "list.csv", index=False)
    return root / "list.csv"


@pytest.mark.parametrize("rule", ["stratified", "domainbed", "official"])
@pytest.mark.parametrize("target", [None, "test", "red"])
def test_given_splits_decide_the_roles(manifest, tmp_path, rule, target):
    settings = {"columns.domain": "colour", "split.rule": rule, "split.near_duplicates": False}
    rows = pd.read_parquet(redomain.split(manifest, tmp_path / "split", target, 0, settings))
    rows = rows.merge(pd.read_csv(manifest)[["path", "split"]]).set_index("path")
    expected = rows["split"].replace("test", "unused" if target == "red" else "test")
    expected["copy.png"] = "unused"
    is_compared = rows["domain"] != target
    assert rows["role"][is_compared].tolist() == expected[is_compared].tolist()


def test_fit_only_scores_the_test_split(manifest, tmp_path, capsys):
    for _ in range(2):  # the second call must recognise its own output
        model = redomain.fit(manifest, tmp_path / "model", "erm", settings=TINY_SETTINGS)
    dataset = Dataset(manifest)
    test_hashes = dataset.samples["sha256"][dataset.mark_split("test")]
    assert model_io.count_seen_images(model, test_hashes) == 0
    assert f"% of {len(test_hashes)} images" in capsys.readouterr().err
    labels = pd.read_parquet(redomain.labels(manifest, tmp_path / "labels", "random", domains=2))
    assert not labels["sha256"][labels["fitted"]].isin(test_hashes).any()


def test_prepared_data_keeps_metadata_and_rejects_other_roles(manifest, tmp_path):
    prepared = redomain.prepare(manifest, tmp_path / "prepared", TINY_SETTINGS)
    pd.testing.assert_frame_equal(
        Dataset(prepared).metadata.astype(object), Dataset(manifest).metadata.astype(object)
    )
    with pytest.raises(RedomainError, match=r"prepared without columns\.domain=colour"):
        redomain.split(prepared, tmp_path / "split", "test", 0, {"columns.domain": "colour"})


def test_manifest_edits_change_only_the_affected_job_keys(manifest, monkeypatch):
    def plan_outputs(rows, **settings):
        rows.to_csv(manifest, index=False)
        settings |= {"data": str(manifest), "methods": "erm", "seeds": 0}
        (run,) = Plan(resolve_settings(TINY_SETTINGS, settings), False).list_runs("table1")
        assert run.target == "test"
        return run.prepare_job.output, run.split_job.output, run.train_job.output

    def list_changes(rows, **settings):
        return [a != b for a, b in zip(baseline, plan_outputs(rows, **settings), strict=True)]

    monkeypatch.chdir(manifest.parent.parent)
    rows = pd.read_csv(manifest)
    baseline, test_rows = plan_outputs(rows), rows.index[rows["split"] == "test"]
    renamed = rows.rename(columns={"class_name": "y"})
    assert list_changes(renamed, **{"columns.class_name": "y"}) == [False, False, False]
    assert list_changes(rows.assign(colour="grey")) == [True, False, False]
    assert list_changes(rows.drop(test_rows[-1])) == [True, True, False]
    assert list_changes(rows.drop(test_rows[0])) == [True, True, True]  # frees its copy
    assert list_changes(rows.replace({"split": {"val": "train"}})) == [True, True, True]
    assert list_changes(rows, targets="test", **{"columns.domain": "colour"}) == [True] * 3


@pytest.mark.slow
def test_fold_discovery_imports_no_torch_into_planning(images, tmp_path):
    code = (
        "import sys; from redomain.config.settings import resolve_settings as resolve;"
        "from redomain.planning.folds import Folds;"
        f"folds = Folds({str(images / 'red')!r}, resolve({TINY_SETTINGS!r}), True);"
        "assert folds.labels_file.exists() and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0
