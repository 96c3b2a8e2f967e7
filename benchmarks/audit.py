"""python -m benchmarks.audit DATA FOREIGN_IMAGES OUTPUT_DIRECTORY

Plants wrong labels, near-duplicates and foreign images in DATA, and scores `redomain audit` and
Cleanlab's Datalab on the same features. Needs `pip install 'cleanlab[datalab]'`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import redomain
from redomain.artifacts.job_keys import FeatureSource
from redomain.data.dataset import Dataset
from redomain.data.directory_walk import DirectoryWalk
from redomain.engine.feature_cache import FeatureCache

SETTINGS = {"preset": "probe"}
FLIPPED_FRACTION, COPIES_PER_EDIT, FOREIGN_COUNT = 0.05, 15, 25
EDITS = {
    "JPEG quality 30": lambda image: image,
    "half size": lambda image: image.reduce(2),
    "20% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 200)),
    "mirrored": ImageOps.mirror,
    "central 90%": lambda image: ImageOps.crop(image, min(image.size) // 20),
    "corner 85%": lambda image: image.crop((0, 0, image.width * 0.85, image.height * 0.85)),
    "rotated 3 degrees": lambda image: image.rotate(3, Image.Resampling.BILINEAR),
}


def plant_faults(data: Path, foreign_directory: Path, output_directory: Path) -> pd.DataFrame:
    """Return a manifest of `data`, with the columns `fault` and, for a copy, `original`."""
    rng, dataset = np.random.default_rng(0), Dataset(data)
    rows = dataset.samples[["path", "class_name"]].assign(fault="", original="")
    rows["path"] = [str((dataset.scan.root / path).absolute()) for path in rows["path"]]
    classes, shuffled = sorted(set(rows["class_name"])), rng.permutation(len(rows))
    for index in shuffled[: round(FLIPPED_FRACTION * len(rows))]:
        others = [name for name in classes if name != rows.at[index, "class_name"]]
        rows.loc[index, ["class_name", "fault"]] = str(rng.choice(others)), "flipped"

    added_rows = []
    for index, edit in zip(shuffled[::-1], list(EDITS) * COPIES_PER_EDIT, strict=False):
        original, class_name = rows.loc[index, ["path", "class_name"]]
        file = (output_directory / f"copy_{index}.jpg").absolute()
        image = EDITS[edit](Image.open(original).convert("RGB"))
        image.save(file, quality=30 if edit.startswith("JPEG") else 90)
        added_rows.append((str(file), class_name, edit, original))
    for path in rng.choice(DirectoryWalk(foreign_directory).paths(), FOREIGN_COUNT, replace=False):
        file = (foreign_directory / path).absolute()
        added_rows.append((str(file), str(rng.choice(classes)), "foreign", ""))
    return pd.concat([rows, pd.DataFrame(added_rows, columns=rows.columns)], ignore_index=True)


def read_audit_issues(facts: dict) -> dict:
    """Return the issues that `score_issues` takes, from the JSON of an audit."""
    return {
        "suspects": [suspect["path"] for suspect in facts["label_suspects"]],
        "wrong": [suspect["path"] for suspect in facts["label_suspects"] if suspect["is_likely"]],
        "outliers": [outlier["path"] for outlier in facts["outliers"]],
        "duplicates": [duplicates["paths"] for duplicates in facts["near_duplicates"]],
    }


def find_datalab_issues(prepared: Path) -> dict:
    """Run Datalab with its defaults on the audit's embeddings.

    It gets the features and, as its tutorial advises, out-of-sample class probabilities.
    """
    from cleanlab import Datalab
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    dataset = Dataset(prepared)
    paths, train = dataset.samples["path"], dataset.settings.train
    cache = FeatureCache(FeatureSource(train.backbone, train.weights, 112), dataset.settings)
    pixels = dataset.load_pixels(paths, 112, prepared).fit_preprocessing(np.ones(len(paths), bool))
    features = cache.load_embeddings(pixels).numpy()
    classes = pd.factorize(dataset.samples["class_name"], sort=True)[0]
    probabilities = cross_val_predict(
        LogisticRegression(max_iter=200),
        features / np.linalg.norm(features, axis=1, keepdims=True),
        classes,
        cv=StratifiedKFold(5, shuffle=True, random_state=0),
        method="predict_proba",
    )
    lab = Datalab({"label": classes}, label_name="label", verbosity=0)
    label_options = {"clean_learning_kwargs": {"find_label_issues_kwargs": {"n_jobs": 1}}}
    issue_types = {"label": label_options, "outlier": {}, "near_duplicate": {}}
    lab.find_issues(features=features, pred_probs=probabilities, issue_types=issue_types)
    issues, copies = lab.get_issues(), lab.get_issues("near_duplicate")["near_duplicate_sets"]
    return {
        "suspects": list(paths[issues["label_score"].argsort()]),
        "wrong": list(paths[issues["is_label_issue"]]),
        "outliers": list(paths[issues["is_outlier_issue"]]),
        "duplicates": [list(paths[[i, *others]]) for i, others in copies.items() if len(others)],
    }


def score_issues(issues: dict, rows: pd.DataFrame, root: Path) -> dict[str, str]:
    """Compare `issues`, whose paths are relative to `root`, with the faults in `rows`."""
    faults = {Path(path).resolve(): fault for path, fault in rows[["path", "fault"]].to_numpy()}

    def count_faults(paths: list[str], fault: str) -> str:
        return f"{sum(faults[(root / path).resolve()] == fault for path in paths)} of {len(paths)}"

    sets = [{(root / path).resolve() for path in paths} for paths in issues["duplicates"]]
    copies = rows[rows["original"] != ""]
    is_found = pd.Series(
        [
            any({Path(copy).resolve(), Path(original).resolve()} <= paths for paths in sets)
            for copy, original in copies[["path", "original"]].to_numpy()
        ],
        copies.index,
    )
    flipped_count = (rows["fault"] == "flipped").sum()
    return {
        f"flipped, among the top {flipped_count} suspects": count_faults(
            issues["suspects"][:flipped_count], "flipped"
        ),
        "flipped, among the flagged labels": count_faults(issues["wrong"], "flipped"),
        "foreign, among the flagged outliers": count_faults(issues["outliers"], "foreign"),
        "copies found": f"{is_found.sum()} of {len(copies)}",
        **is_found.groupby(copies["fault"]).sum().astype(str),
        "images in duplicate sets": str(len(set().union(*sets))),
    }


def main(data: Path, foreign_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    rows, manifest = plant_faults(data, foreign_directory, output_directory), "manifest.csv"
    rows[["path", "class_name"]].to_csv(output_directory / manifest, index=False)
    prepared = output_directory / "prepared"
    redomain.prepare(output_directory / manifest, prepared, SETTINGS, overwrite=True)
    page = redomain.audit(prepared, output_directory / "audit.html", overwrite=True)
    issues = {
        "audit": read_audit_issues(json.loads(page.with_suffix(".json").read_text())),
        "Datalab": find_datalab_issues(prepared),
    }
    scores = {name: score_issues(found, rows, output_directory) for name, found in issues.items()}
    print(pd.DataFrame(scores).to_string())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
