import json
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from bs4 import BeautifulSoup
from PIL import Image, ImageOps

import redomain
from helpers import TINY_SETTINGS, make_images
from redomain.auditing import duplicates, label_errors
from redomain.auditing.domains import find_shortcut
from redomain.auditing.findings import list_findings
from redomain.auditing.inputs import AuditInputs, select_user_metadata
from redomain.auditing.model_errors import compute_reliability, find_failing_groups
from redomain.auditing.neighbours import find_neighbours
from redomain.auditing.outliers import compute_outlier_scores
from redomain.cli import app
from redomain.data.binning import bin_columns, bin_values
from redomain.data.dataset import Dataset
from redomain.labellers import shortcut
from redomain.labellers.division import Division
from redomain.reporting import audit_page, page_parts

MARKUP = "<img src=x onerror=1>&"


def make_texture(seed, side=96):
    values = np.random.default_rng(seed).integers(0, 256, (9, 9, 3), np.uint8)
    return Image.fromarray(values).resize((side, side), Image.Resampling.BICUBIC)


def make_clusters(count, class_count=4):
    """Return unit-length embeddings around one centre per class, and the classes."""
    generator, classes = torch.Generator().manual_seed(0), torch.arange(count) % class_count
    centres = torch.randn(class_count, 32, generator=generator)
    return F.normalize(centres[classes] + torch.randn(count, 32, generator=generator)), classes


def read_facts(page):
    return json.loads(page.with_suffix(".json").read_text())


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """A manifest with a leak, an unreadable file and markup in its names, and its audit."""
    directory = tmp_path_factory.mktemp("audit")
    root = make_images(directory / "photos", per_class=8, domains=["blue", "red"])
    make_texture(0).save(root / f"red/bar/{MARKUP}.png")
    ImageOps.mirror(make_texture(0)).save(root / "red/bar/mirrored.png")
    (root / "red/bar/broken.png").write_bytes((root / "red/bar/0.png").read_bytes()[:60])
    files = sorted(root.glob("*/*/*.png"))
    rows = pd.DataFrame(
        {
            "path": [str(file.relative_to(directory)) for file in files],
            "class_name": [{"ring": f"={MARKUP}"}.get(f.parent.name, f.parent.name) for f in files],
            "split": ["test" if file.stem in ("0", "mirrored") else "train" for file in files],
            f"camera {MARKUP}": [f"{file.parts[-3]} {MARKUP}" for file in files],
        }
    )
    rows.to_csv(data := directory / "data.csv", index=False)
    settings = TINY_SETTINGS | {"train.steps": 2}
    model = redomain.fit(root / "blue", directory / "model.safetensors", "erm", settings=settings)
    page = redomain.audit(
        data, directory / "audit.html", model, directory / "out/reviewed.csv", 2, settings=settings
    )
    return data, page, read_facts(page)


def test_audit_reports_leak_unreadable_file_and_matching_column(audited):
    _, _, facts = audited
    assert facts["shortcut_found"] is False
    assert facts["findings"][0]["title"].startswith("Leaks across splits")
    assert "photos/red/bar/mirrored.png" in facts["leaks"]["by_copy"]
    assert facts["near_duplicate_count"] == sum(
        len(s["paths"]) - 1 for s in facts["near_duplicates"]
    )
    assert facts["near_duplicate_count"] < 14  # equal shapes on different noise are not copies
    assert list(facts["unreadable"]) == ["photos/red/bar/broken.png"]
    assert facts["style"]["matching_columns"][f"camera {MARKUP}"] > 0.7
    for domain in facts["style"]["domains"]:
        is_red = domain["typical_values"][f"camera {MARKUP}"]["value"].startswith("red")
        assert ("redder" if is_red else "bluer") in domain["traits"]
    assert (facts["model"]["images"], facts["model"]["scored_split"]) == (7, "test")


def test_page_is_self_contained_and_names_stay_text(audited):
    page = BeautifulSoup(audited[1].read_text(), "html.parser")
    assert not page.select("script, link, [onerror]")
    assert all(image["src"].startswith("data:image/jpeg") for image in page.select("img"))
    assert f"camera {MARKUP}" in [label.text.strip() for label in page.select(".plot label")]
    assert all(page.select(link["href"]) for link in page.select("a"))


def test_manifest_is_valid_data_that_groups_duplicates(audited):
    data, _, facts = audited
    samples = Dataset(data.parent / "out/reviewed.csv").samples.set_index("path")
    assert len(samples) == facts["images"]
    assert set(samples["class_name"]) == set(facts["classes"])
    for duplicate_set in facts["near_duplicates"]:
        groups = samples["group"][[f"../{path}" for path in duplicate_set["paths"]]]
        assert groups.notna().all() and groups.nunique() == 1


def test_users_column_is_not_mistaken_for_an_audit_result(audited):
    reviewed = Dataset(audited[0].parent / "out/reviewed.csv")
    assert set(select_user_metadata(reviewed)) == {"split", f"camera {MARKUP}"}
    own_data = SimpleNamespace(metadata=pd.DataFrame({"issue": ["scratch"]}))
    assert list(select_user_metadata(own_data)) == ["manifest_issue"]


def test_audit_replaces_neither_an_input_nor_a_foreign_file(audited, tmp_path):
    data = audited[0]
    with pytest.raises(redomain.RedomainError, match="also an input"):
        redomain.audit(data, tmp_path / "a.html", manifest=data, overwrite=True)
    (tmp_path / "a.json").write_text("{}")
    with pytest.raises(redomain.RedomainError, match=r"would replace .*a\.json"):
        redomain.audit(data, tmp_path / "a.html")


def test_too_few_images_are_rejected(tmp_path):
    data = make_images(tmp_path / "data", per_class=2, domains=["red"])
    with pytest.raises(redomain.RedomainError, match="has 6 readable images"):
        redomain.audit(data, tmp_path / "a.html", settings=TINY_SETTINGS)


def test_shortcut_is_the_first_finding_and_shows_its_minority(tmp_path, monkeypatch):
    data = make_images(tmp_path / "data", per_class=12, domains=["blue", "red"])
    for pattern in ("*/ring/*", "blue/bar/[1-9]*", "red/disc/[1-9]*"):
        for file in list(data.glob(pattern)):
            file.unlink()
    shutil.copy(data / "red/bar/1.png", data / "red/bar/copy.png")
    change = {"plain": 50.0, "corrected": 90.0}
    finding = {"found": True, "strength": 0.8, "classes": {"0": 0.8}, "minority_images": 2}
    finding |= {"minority_accuracy": change, "majority_accuracy": change}
    # A significant shortcut needs far more images. The labeller has its own tests.
    monkeypatch.setattr(shortcut, "divide", lambda s, **_: Division(s.given, shortcut=finding))
    facts = read_facts(redomain.audit(data, tmp_path / "a.html", settings=TINY_SETTINGS))
    assert facts["shortcut_found"] and facts["findings"][0]["section"] == "shortcut"
    (group,) = facts["shortcut"]["groups"]
    assert (group["class_name"], group["minority"]["examples"]) == ("bar", ["blue/bar/0.png"])
    assert facts["shortcut"]["matching_columns"] == {"domain": 1}


def test_weak_shortcut_must_persist_without_suspect_labels(prepared, tmp_path, monkeypatch):
    finding = {"found": True, "minority_accuracy": {"plain": 65.0, "corrected": 69.0}}

    def divide(sources, **_):
        return Division(sources.given, shortcut=finding | {"found": bool(sources.fitted.all())})

    monkeypatch.setattr(shortcut, "divide", divide)
    facts, _, _ = find_shortcut(AuditInputs(Dataset(prepared), tmp_path), np.arange(90) < 5)
    assert not facts["found"] and "wrong labels" in facts["note"]


def test_suggested_commands_parse(audited, monkeypatch):
    facts = audited[2] | {"classes": {"a": 1, "b": 50}}
    review = ["--out", "a.html", "--manifest", "reviewed.csv"]
    calls = []
    for name in ("audit", "fit", "run", "labels", "predict"):
        monkeypatch.setattr(redomain, name, lambda *args, **_: calls.append(args) or "")
    findings = list_findings(facts, ["my photos", "--set=preset=demo"], review)
    for finding in findings:
        if finding["section"] in ("duplicates", "unreadable", "classes"):
            app(shlex.split(finding["command"])[1:], standalone_mode=False)
    assert len(calls) >= 3 and all(arguments[0] == "my photos" for arguments in calls)


def test_alignment_accepts_edited_copies_and_rejects_other_images():
    original = make_texture(0)
    edited = [
        ImageOps.mirror(original),
        original.crop((0, 0, 84, 84)),
        original.rotate(3, Image.Resampling.BILINEAR),
        original.point(lambda value: 0.7 * value + 20),
    ]
    images = [original, *edited, *map(make_texture, range(1, 9)), Image.new("RGB", (9, 9))]
    thumbnails = np.stack([image.convert("L").resize((48, 48)) for image in images])
    pairs = np.array([(0, index) for index in range(1, len(images))])
    correlations = duplicates.compute_aligned_correlations(torch.tensor(thumbnails[:, None]), pairs)
    assert (correlations > 0).tolist() == [True] * 4 + [False] * 9


def test_neighbours_match_a_full_sort():
    embeddings = make_clusters(600)[0]
    expected = (embeddings @ embeddings.T).sort(descending=True).values[:, 1:4]
    torch.testing.assert_close(find_neighbours(embeddings, 3).similarities, expected)


def test_leave_one_out_scores_match_refitting():
    embeddings, classes = make_clusters(40)
    kernel, targets = (2 * (embeddings @ embeddings.T - 1)).exp(), F.one_hot(classes).float()
    expected = kernel[0, 1:] @ torch.linalg.solve(kernel[1:, 1:] + 0.3 * torch.eye(39), targets[1:])
    scores = label_errors.predict_leave_one_out(embeddings, classes)
    torch.testing.assert_close(scores[0], expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("flipped_count", [0, 20])
def test_flipped_labels_are_likely_wrong(flipped_count, monkeypatch):
    monkeypatch.setattr(label_errors, "_LANDMARK_COUNT", 200)
    embeddings, classes = make_clusters(400)
    classes[:flipped_count] = (classes[:flipped_count] + 1) % 4
    scores = label_errors.predict_leave_one_out(embeddings, classes)
    is_likely = label_errors.compute_error_log_odds(scores, classes) > 0
    assert is_likely[:flipped_count].sum() >= 0.8 * flipped_count
    assert is_likely[flipped_count:].sum() <= 0.2 * flipped_count


def test_foreign_embeddings_have_the_highest_outlier_scores():
    embeddings = F.pad(make_clusters(300)[0], (0, 3))
    embeddings[:3] = torch.eye(35)[32:]
    scores = compute_outlier_scores(embeddings, find_neighbours(embeddings, 20))
    assert sorted(scores.topk(3).indices.tolist()) == [0, 1, 2]


def test_only_the_failing_group_is_reported():
    rng = np.random.default_rng(0)
    columns = pd.DataFrame(
        {name: rng.choice(list("abc"), 900) for name in ("class_name", "site", "x")}
    )
    is_hard = columns["class_name"].eq("a") & columns["site"].eq("b")
    is_correct = pd.Series(rng.random(900) < np.where(is_hard, 0.3, 0.95))
    groups = [group for group, _ in find_failing_groups(is_correct, columns)]
    assert groups == [{"class_name": "a", "site": "b"}]
    assert not find_failing_groups(pd.Series(rng.random(900) < 0.8), columns)
    assert not find_failing_groups(is_correct, columns[[]])


def test_reliability_bins():
    bins = compute_reliability(pd.Series([0.52, 0.58, 1.0]), pd.Series([True, False, True]))
    assert [list(item.values()) for item in bins] == [[2, pytest.approx(55), 50], [1, 100, 100]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["10", "9", ""], ["9", "10", "(empty)"]),
        (["1", "2", "3", "4", "5", "6", None], ["1 to 2", "3 to 4", "5 to 6", "(empty)"]),
        (["b", "b", "a", "a", "c", "d"], ["(other)", "a", "b"]),
    ],
)
def test_values_are_binned_in_order(values, expected):
    assert list(bin_values(pd.Series(values), 3).cat.categories) == expected


def test_constant_and_identifier_columns_are_dropped():
    columns = pd.DataFrame(
        {"id": [f"x{i}" for i in range(50)], "one": "a", "site": ["a", "b"] * 25}
    )
    assert list(bin_columns(columns, 5)) == ["site"]


def test_page_stays_under_10_mb_with_100_000_items(audited, monkeypatch):
    facts, paths = audited[2], [f"{'x' * 100}.png"] * 100_000
    item = {"path": paths[0], "class_name": "a", "suggested_class": "b", "is_likely": True}
    domains = [facts["style"]["domains"][0] | {"examples": paths[:12]}] * 100
    side = {"images": 1, "examples": paths[:12]}
    group = {"class_name": "a", "domain": 0, "majority": side, "minority": side}
    mistakes = [item | {"prediction": "b", "confidence": 1}] * 8
    failing_group = {"group": {}, "images": 1, "accuracy": 0, "mistakes": mistakes}
    facts = facts | {
        "label_suspects": [item] * 100_000,
        "outliers": [item] * 100_000,
        "near_duplicates": [facts["near_duplicates"][0] | {"paths": paths}] * 50_000,
        "classes": dict.fromkeys(map(str, range(10_000)), 10),
        "style": {"note": None, "domains": domains},
        "shortcut_found": True,
        "shortcut": {"groups": [group] * 1000, "domains": domains},
        "model": facts["model"] | {"failing_groups": [failing_group] * 6, "mistakes": mistakes},
    }
    rng = np.random.default_rng(0)
    points = pd.DataFrame(rng.random((page_parts.MAX_PLOTTED_POINTS, 2)), columns=["x", "y"])
    columns = pd.DataFrame(rng.integers(0, 3, (len(points), 120)))
    plot = page_parts.build_scatter_plot(points.assign(path=paths[0]), columns)
    noise = SimpleNamespace(read=lambda _: rng.integers(0, 256, (1, 128, 128, 3), np.uint8))
    thumbnail = page_parts.encode_thumbnail(noise, 0)  # which compresses worst
    monkeypatch.setattr(audit_page, "encode_thumbnail", lambda *_: thumbnail)
    page = audit_page.render_audit_page(facts, plot, noise, pd.Index(paths[:1]))
    assert len(page.encode()) < 10**7
