"""Commands that train, apply, evaluate and export a final model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import redomain
from redomain.cli.application import (
    Config,
    Data,
    Images,
    Out,
    Overwrite,
    Scratch,
    SettingPairs,
    SkipUnreadable,
    app,
    collect_settings,
)
from redomain.reporting.score_summary import format_novelty, format_scores
from redomain.utils.csv_writer import format_frame
from redomain.utils.progress import log_info

Model = Annotated[Path, Argument(help="A model file from `fit` or `train`.")]


@app.command()
def fit(
    data: Data,
    out: Out,
    method: Annotated[str, Option(help="Or erm, htcl, coral+style and so on.")] = "recommended",
    seed: int = 0,
    preset: Annotated[
        str | None,
        Option(
            help="Default: accurate for recommended, and laptop for other methods. "
            "probe is the fastest: it freezes the backbone."
        ),
    ] = None,
    skip_unreadable: SkipUnreadable = False,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Train the final model on all domains. Repeat the command to resume."""
    settings = collect_settings(config, preset, pairs, skip_unreadable, out)
    print(redomain.fit(data, out, method, None, seed, settings, overwrite))


@app.command()
def predict(
    model: Model,
    images: Images,
    out: Annotated[Path | None, Option(help="A CSV or parquet file. Default: print.")] = None,
    skip_unreadable: SkipUnreadable = False,
    pairs: SettingPairs = None,
    overwrite: Overwrite = False,
) -> None:
    """Predict each image's class, with a confidence and its distance from the training data."""
    settings = collect_settings(None, None, pairs, skip_unreadable)
    rows = redomain.predict(model, images, out, settings, overwrite)
    print(f"{out}\n" if out else format_frame(rows), end="", flush=True)
    if len(is_ood := rows["is_ood"].dropna()):
        log_info(format_novelty(int(is_ood.sum()), len(is_ood)))


@app.command()
def evaluate(
    model: Model,
    data: Data,
    out: Annotated[Path | None, Option(help="Also write the scores as JSON.")] = None,
    split: Annotated[
        Path | None, Option(help="The model's split file, to score only its target.")
    ] = None,
    group_by: Annotated[
        str | None,
        Option(
            metavar="COLUMN[,COLUMN]",
            help="Also score each group: a class with one value of each of these columns, such "
            "as domain or any column of the manifest.",
        ),
    ] = None,
    skip_unreadable: SkipUnreadable = False,
    pairs: SettingPairs = None,
    config: Config = None,
    scratch: Scratch = None,
    overwrite: Overwrite = False,
) -> None:
    """Score a model on labelled images: overall, and by class, domain and group."""
    settings = collect_settings(config, None, pairs, skip_unreadable, out)
    scores = redomain.evaluate(model, data, out, split, settings, scratch, overwrite, group_by)
    print(format_scores(scores), end="")


@app.command()
def export(
    model: Model,
    out: Annotated[Path, Option(help="The output directory.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a model for timm and onnxruntime, with its class names and preprocessing."""
    print(redomain.export(model, out, overwrite))
