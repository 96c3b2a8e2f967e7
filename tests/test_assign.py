import shutil

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from sklearn.metrics import normalized_mutual_info_score as nmi

import redomain
from helpers import TINY_SETTINGS, make_images
from redomain.artifacts import parquet
from redomain.cli import app
from redomain.reporting.labels_page import render_labels_page

DOMAINS = ["blue", "red"]


@pytest.fixture(scope="module")
def new_images(tmp_path_factory):
    return make_images(tmp_path_factory.mktemp("new"), per_class=2, seed=9, domains=DOMAINS)


def test_labels_without_classes_are_assigned_after_the_images_are_deleted(new_images, tmp_path):
    (flat := tmp_path / "flat").mkdir()
    for file in make_images(tmp_path / "shapes", domains=DOMAINS).glob("*/*/*.png"):
        file.rename(flat / " ".join(file.parts[-3:]))
    file = redomain.labels(flat, tmp_path / "labels.parquet", domains=2, settings=TINY_SETTINGS)
    labels = pd.read_parquet(file)
    assert "class_name" not in labels
    assert nmi(labels["domain"], labels["path"].str.startswith("red")) == 1
    page = redomain.inspect(file).read_text()
    assert "Sizes by class" not in page and "consensus is chosen" in page

    shutil.rmtree(flat)
    out = tmp_path / "domains.csv"
    app(["assign", str(file), str(new_images), "--out", str(out)], standalone_mode=False)
    assigned, red_domain = pd.read_csv(out), labels.set_index("path")["domain"]["red bar 0.png"]
    assert list(assigned) == ["path", "domain"]
    assert assigned["domain"].eq(red_domain).equals(assigned["path"].str.startswith("red"))


def test_domains_of_a_users_file_keep_their_names(new_images, tmp_path):
    data = make_images(tmp_path / "data", per_class=4, domains=DOMAINS)
    paths = pd.Series([file.relative_to(data).as_posix() for file in data.glob("*/*/*.png")])
    rows = pd.DataFrame({"path": paths, "domain": paths.str.split("/").str[0]})
    rows.to_csv(file := tmp_path / "mine.csv", index=False)
    with pytest.raises(redomain.RedomainError, match="--data"):
        redomain.assign(file, new_images)

    images = shutil.copytree(new_images, tmp_path / "new")
    (images / "broken.png").write_bytes((images / "red/bar/0.png").read_bytes()[:60])
    settings = TINY_SETTINGS | {"skip_unreadable": True}
    assigned = redomain.assign(file, images, data=data, settings=settings)
    domains = assigned.set_index("path")["domain"]
    assert pd.isna(domains.pop("broken.png"))
    assert domains.tolist() == [path.split("/")[0] for path in domains.index]


def test_labellers_own_weights_are_not_applied_to_a_fitted_classifier(new_images, tmp_path):
    settings = TINY_SETTINGS | {"stage1.mmld.weights": "pretrained"}
    file = redomain.labels(new_images, tmp_path / "labels.parquet", "given", settings=settings)
    rows, header = parquet.read_table(file, "labels")
    parquet.write_table(file, "labels", rows, header | {"labeller": "mmld"})
    assert list(redomain.assign(file, new_images, settings=settings)["domain"]) == [0] * 6 + [1] * 6


def test_ignore_classes_reads_any_layout(tmp_path):
    data = make_images(tmp_path / "data", per_class=2, domains=["red"])
    (data / "red/bar/0.png").rename(data / "red/0.png")
    options = {"settings": TINY_SETTINGS, "ignore_classes": True}
    assert len(pd.read_parquet(redomain.labels(data, tmp_path / "a", "random", **options))) == 6
    with pytest.raises(redomain.RedomainError, match="shortcut needs two or more classes"):
        redomain.labels(data, tmp_path / "b", "shortcut", **options)


def test_inspect_ranks_candidates_and_shows_the_shortcut(pixels):
    rows = pd.DataFrame({"path": list("abcd"), "class_name": list("xxyy"), "domain": [0, 1] * 2})
    rows = rows.assign(given_domain=None, x=range(4), y=range(4))
    candidates = [
        {"origin": "4 clusters", "H": None, "score": score, "sizes": [2, 2], "chosen": score == 5}
        for score in (1.0, 5.0, 3.0)
    ]
    header = {"labeller": "shortcut", "candidates": candidates, "shortcut": {"found": False}}
    page = BeautifulSoup(render_labels_page("t", header, rows, rows, pixels), "html.parser")
    table = page.select("table")[-1]
    assert [cell.text for cell in table.select("tbody th")] == ["2, chosen", "3", "1"]
    assert table.select("thead th")[-1].text == "errors explained"
    assert "No shortcut was found." in page.text
