"""One command per step. Steps are imported lazily, to keep `--help` fast."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import redomain
from redomain.cli.application import (
    DATA_HELP,
    Config,
    Data,
    Images,
    Out,
    Overwrite,
    Preset,
    Scratch,
    SettingPairs,
    SkipUnreadable,
    app,
    collect_settings,
)

IgnoreClasses = Annotated[
    bool, Option("--ignore-classes", help="Read images in any layout, without their labels.")
]


@app.command()
def download(
    name: Annotated[
        str,
        Argument(
            help="pacs, vlcs, office_home, terra_incognita, digits_dg, domain_net, colored_mnist "
            "or demo."
        ),
    ],
    folder: Annotated[Path, Option(help="The parent directory: the output is FOLDER/NAME.")] = Path(
        "data"
    ),
    source: Annotated[
        list[str] | None,
        Option("--from", help="A directory, archive or URL to use. Repeat it for each part."),
    ] = None,
) -> None:
    """Fetch and verify a benchmark."""
    print(redomain.download(name, folder, source or ()))


@app.command()
def prepare(
    data: Annotated[str, Argument(help=f"{DATA_HELP}.")],
    out: Annotated[Path, Option(help="The output directory.")],
    preset: Preset = None,
    skip_unreadable: SkipUnreadable = False,
    pairs: SettingPairs = None,
    config: Config = None,
    fingerprint: Annotated[str | None, Option(hidden=True)] = None,
    overwrite: Overwrite = False,
) -> None:
    """List the images, and decode them once."""
    settings = collect_settings(config, preset, pairs, skip_unreadable)
    print(redomain.prepare(data, out, settings, fingerprint, overwrite))


@app.command()
def features(
    data: Data,
    out: Annotated[Path, Option(help="A JSON summary to write.")],
    backbone: Annotated[str | None, Option(help="Default: train.backbone.")] = None,
    weights: Annotated[str | None, Option(help="Default: train.weights.")] = None,
    image_size: Annotated[int | None, Option(help="Default: train.image_size.")] = None,
    preset: Preset = None,
    skip_unreadable: SkipUnreadable = False,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Cache a frozen backbone's features, for the probe preset and the labellers."""
    settings = collect_settings(config, preset, pairs, skip_unreadable, out)
    print(redomain.features(data, out, backbone, weights, image_size, settings, overwrite))


@app.command()
def audit(
    data: Data,
    out: Annotated[Path, Option(help="The page to write. Its facts go beside it, as JSON.")],
    model: Annotated[Path | None, Option(help="Also show where this model fails.")] = None,
    manifest: Annotated[
        Path | None, Option(help="Also write a CSV manifest to review, and then to train on.")
    ] = None,
    domains: Annotated[
        int | None, Option(help="The domain count. Default: as given, or as `style` finds.")
    ] = None,
    ignore_classes: IgnoreClasses = False,
    preset: Preset = None,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Find a dataset's domains, shortcuts, duplicates, wrong labels and outliers."""
    settings = collect_settings(config, preset, pairs, out=out)
    print(redomain.audit(data, out, model, manifest, domains, ignore_classes, settings, overwrite))


@app.command()
def split(
    data: Data,
    out: Out,
    target: Annotated[str, Option(help="The domain to leave out.")],
    seed: int = 0,
    folds: Annotated[
        Path | None, Option(help="Labels whose domains, fold_0 and so on, are the targets.")
    ] = None,
    preset: Preset = None,
    skip_unreadable: SkipUnreadable = False,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Assign each image a role for one target and seed."""
    settings = collect_settings(config, preset, pairs, skip_unreadable, out)
    print(redomain.split(data, out, target, seed, settings, folds, overwrite))


@app.command()
def labels(
    data: Data,
    out: Out,
    labeller: Annotated[
        str | None,
        Option(help="style (default), shortcut, xrm, htcl, or another in docs/labels.md."),
    ] = None,
    domains: Annotated[
        int | None, Option(help="The domain count. Default: as given, or as `style` finds.")
    ] = None,
    exclude: Annotated[list[str] | None, Option(help="A domain to leave out. Repeatable.")] = None,
    seed: Annotated[int | None, Option(help="Default: the split's, or 0.")] = None,
    split: Annotated[Path | None, Option(help="Learn only from its training images.")] = None,
    preset: Preset = None,
    skip_unreadable: SkipUnreadable = False,
    pairs: SettingPairs = None,
    config: Config = None,
    scratch: Scratch = None,
    overwrite: Overwrite = False,
    ignore_classes: IgnoreClasses = False,
) -> None:
    """Stage 1: divide the images into domains, and write the labels as parquet or CSV."""
    settings = collect_settings(config, preset, pairs, skip_unreadable, out)
    arguments = (labeller, domains, exclude or (), seed, split, settings, scratch, overwrite)
    print(redomain.labels(data, out, *arguments, ignore_classes))


Labels = Annotated[Path, Argument(help="A CSV or parquet file with path and domain columns.")]
LabelledData = Annotated[
    str | None, Option(help="The images. Default: the dataset recorded in the labels file.")
]


@app.command()
def assign(
    labels: Labels,
    images: Images,
    out: Annotated[Path, Option(help="The CSV or parquet file to write.")],
    data: LabelledData = None,
    preset: Preset = None,
    skip_unreadable: SkipUnreadable = False,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Assign new images, which need no class, to the domains of a labels file."""
    settings = collect_settings(config, preset, pairs, skip_unreadable, out)
    redomain.assign(labels, images, out, data, settings, overwrite)
    print(out)


@app.command()
def heterogeneity(
    labels: Annotated[list[Path], Argument(help="One or more labels files, to compare.")],
    data: LabelledData = None,
    preset: Preset = None,
    pairs: SettingPairs = None,
    config: Config = None,
) -> None:
    """Measure H for any labels, on held-out images. Lower is more heterogeneous."""
    scores = redomain.heterogeneity(labels, data, collect_settings(config, preset, pairs))
    print(scores.to_string(index=False, float_format="{:.3f}".format, na_rep="no pairs"))


@app.command()
def inspect(
    labels: Labels,
    data: LabelledData = None,
    out: Annotated[Path | None, Option(help="Default: LABELS, ending in .html.")] = None,
    preset: Preset = None,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one self-contained HTML page about a labels file."""
    settings = collect_settings(config, preset, pairs, out=out)
    print(redomain.inspect(labels, data, out, settings, overwrite))


@app.command()
def train(
    data: Data,
    out: Out,
    split: Annotated[Path, Option(help="A split file from `split`.")],
    labels: Annotated[
        Path | None, Option(help="Domain labels. Default: the given domains.")
    ] = None,
    method: str = "erm",
    preset: Preset = None,
    skip_unreadable: SkipUnreadable = False,
    pairs: SettingPairs = None,
    config: Config = None,
    scratch: Scratch = None,
    overwrite: Overwrite = False,
) -> None:
    """Stage 2: train one method. Repeat the command to resume."""
    settings = collect_settings(config, preset, pairs, skip_unreadable, out)
    print(redomain.train(data, out, split, labels, method, settings, scratch, overwrite))
