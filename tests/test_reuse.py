"""Labels files in training, in external code, in `heterogeneity` and in `inspect`."""

import re
import shutil

import pandas as pd
import pytest
from torchvision.datasets import ImageFolder

import redomain
from helpers import TINY_SETTINGS, have_equal_weights, make_images
from redomain import RedomainError

DOMAIN_INDICES = {"blue": 0, "green": 1}


@pytest.fixture(scope="module")
def style_labels(prepared, tmp_path_factory):
    """Labels from `style`, whose domains equal the colours."""
    return redomain.labels(
        prepared, tmp_path_factory.mktemp("labels") / "ours.parquet", exclude="red"
    )


@pytest.fixture
def train_with_labels(prepared, split, tmp_path):
    return lambda labels, name="model": redomain.train(
        prepared, tmp_path / name, split, labels, "coral", TINY_SETTINGS
    )


@pytest.mark.parametrize(
    "edit",
    [
        lambda rows: rows,
        lambda rows: rows.sample(frac=1, random_state=0)[["domain", "path"]],
        lambda rows: rows.assign(domain=rows["given_domain"]).rename(columns=str.title),
        lambda rows: rows.assign(path="C:\\my data\\" + rows["path"].str.replace("/", "\\")),
        lambda rows: rows.assign(path="./" + rows["path"], domain=rows["domain"] * 7.0 + 3),
    ],
)
def test_user_labels_are_joined_by_path(style_labels, train_with_labels, tmp_path, edit):
    edit(pd.read_parquet(style_labels)).to_csv(tmp_path / "mine.csv", index=False)
    assert have_equal_weights(
        train_with_labels(tmp_path / "mine.csv"), train_with_labels(None, "on given")
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda rows: rows[2:], r"lacks blue/bar/0\.png, blue/bar/1\.png"),
        (lambda rows: rows.assign(class_name="disc"), r"another class for blue/bar/0\.png"),
        (lambda rows: rows.assign(sha256="0"), "other content for .* and 57 more"),
        (lambda rows: rows.assign(domain=["n/a", *["1"] * 59]), "bar/0.png the domain 'n/a'"),
        (lambda rows: pd.concat([rows, rows[:1]]), "more than once"),
        (lambda rows: rows.drop(columns="domain"), "must name the columns path,domain"),
    ],
)
def test_mismatched_labels_are_rejected_with_difference(
    style_labels, train_with_labels, tmp_path, edit, message
):
    edit(pd.read_parquet(style_labels)).to_parquet(tmp_path / "mine.parquet")
    with pytest.raises(RedomainError, match=message):
        train_with_labels(tmp_path / "mine.parquet")


def test_labels_fitted_on_target_are_rejected_by_all_entry_points(
    images, prepared, split, train_with_labels, tmp_path
):
    leaky = redomain.labels(prepared, tmp_path / "leaky.parquet", "mmld")
    rows = pd.read_parquet(leaky)
    rows.to_csv(tmp_path / "saved again.csv")
    rows.assign(path=rows["path"].str.replace("red/", "pink/")).to_csv(tmp_path / "renamed.csv")
    for operation in [
        lambda: train_with_labels(leaky),
        lambda: train_with_labels(tmp_path / "saved again.csv"),
        lambda: train_with_labels(tmp_path / "renamed.csv"),
        lambda: redomain.labels(prepared, tmp_path / "adopted", leaky, split=split),
        lambda: redomain.domain_datasets(leaky, images, target="red"),
    ]:
        with pytest.raises(RedomainError, match="--exclude red"):
            operation()
    given = redomain.labels(prepared, tmp_path / "given.parquet", "given")  # `given` is not fitted
    assert have_equal_weights(train_with_labels(given), train_with_labels(None, "plain"))


def test_attach_accepts_domain_directory_or_root(style_labels, images, tmp_path):
    moved = shutil.copytree(images, tmp_path / "moved", ignore=shutil.ignore_patterns("red"))
    green_dataset = redomain.attach(ImageFolder(moved / "green"), style_labels)
    image, label, domain = green_dataset[25]
    assert (len(green_dataset), image.size, label, domain) == (30, (40, 32), 2, 1)
    assert redomain.attach(ImageFolder(moved), style_labels).domains == [0] * 30 + [1] * 30


def test_attach_accepts_absolute_paths(style_labels, images, tmp_path):
    rows = pd.read_parquet(style_labels)
    rows.assign(path=f"{images}/" + rows["path"])[["path", "domain"]].to_csv(tmp_path / "mine.csv")
    assert redomain.attach(ImageFolder(images / "green"), tmp_path / "mine.csv").domains == [1] * 30


def test_attach_rejects_other_images(style_labels, images, tmp_path):
    with pytest.raises(RedomainError, match="lacks"):
        redomain.attach(ImageFolder(images / "red"), style_labels)
    with pytest.raises(RedomainError, match="other content"):
        redomain.attach(ImageFolder(make_images(tmp_path, seed=1) / "blue"), style_labels)


def test_domain_datasets_match_domain_directories(style_labels, images):
    datasets = redomain.domain_datasets(
        style_labels, images, transform=lambda image: image.size, target="red"
    )
    assert [dataset.samples for dataset in datasets] == [
        ImageFolder(images / name).samples for name in DOMAIN_INDICES
    ]
    assert datasets[1][29] == ((40, 32), 2)
    assert len(redomain.domain_datasets(style_labels, images)) == 2


def test_heterogeneity_compares_label_files_on_held_out_images(style_labels, prepared, tmp_path):
    rows = pd.read_parquet(redomain.labels(prepared, tmp_path / "random.parquet", "random", 2))
    rows[["path", "domain"]].to_csv(tmp_path / "mine.csv")
    scores = redomain.heterogeneity([style_labels, tmp_path / "mine.csv"])
    assert scores["images"].tolist() == [60] * 3  # the images in both files
    style_score, random_score, given_score = scores["H"]
    assert style_score == given_score < -0.5
    assert random_score == pytest.approx(0, abs=0.15)  # although the network could memorise them


def test_inspect_writes_self_contained_html(tmp_path):
    data = make_images(tmp_path / "data")
    (data / "blue/bar").rename(data / 'blue/<b>"bar')
    (data / "blue/disc/0.png").rename(data / "red/disc/stray.png")
    labels = redomain.labels(data, tmp_path / "labels.parquet", settings=TINY_SETTINGS)
    page = redomain.inspect(labels).read_text()
    assert "1 of 90 (1.1%)" in page  # the class that only blue has stays in blue
    assert "From red to domain 0 (1)" in page
    assert "consensus on" in page
    assert page.count("<circle") == 90
    assert "<b>" not in page
    assert set(re.findall(r'(?:src|href)="(.{10})', page)) == {"data:image"}


def test_inspect_of_user_labels_requires_data_option(style_labels, images, tmp_path):
    pd.read_parquet(style_labels)[["path", "given_domain"]].set_axis(
        ["path", "domain"], axis=1
    ).to_csv(tmp_path / "a.csv")
    with pytest.raises(RedomainError, match="--data"):
        redomain.inspect(tmp_path / "a.csv")
    assert (
        "Domain green (30)"
        in redomain.inspect(tmp_path / "a.csv", images, settings=TINY_SETTINGS).read_text()
    )


def test_domain_datasets_omit_skipped_images_and_copies_that_a_split_omits(tmp_path):
    data = make_images(tmp_path / "data", per_class=3)
    shutil.copy(data / "red/bar/0.png", data / "blue/bar/copy.png")
    (data / "blue/bar/broken.png").write_bytes((data / "blue/bar/0.png").read_bytes()[:60])
    settings = TINY_SETTINGS | {"skip_unreadable": True, "split.near_duplicates": False}
    split = redomain.split(data, tmp_path / "split", "red", settings=settings)
    labels = redomain.labels(data, tmp_path / "labels", "given", split=split, settings=settings)
    for target in (None, "red"):
        datasets = redomain.domain_datasets(labels, data, target=target, near_duplicates=False)
        assert list(map(len, datasets)) == [9, 9]
