"""Commands that operate on a workflow directory."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import redomain
from redomain.cli.application import (
    DATA_HELP,
    Config,
    Overwrite,
    Preset,
    SettingPairs,
    SkipUnreadable,
    app,
    collect_settings,
)
from redomain.utils.progress import log_info

Workdir = Annotated[Path, Option(help="The directory that contains data/ and results/.")]


@app.command()
def run(
    data: Annotated[
        str | None,
        Argument(
            help=f"{DATA_HELP}. Default: params.yaml's, the demo, or each table's benchmarks."
        ),
    ] = None,
    workdir: Workdir = Path(),
    preset: Preset = None,
    methods: Annotated[
        str | None, Option(help="Such as erm,htcl,coral+htcl. all is Table 1's rows.")
    ] = None,
    targets: Annotated[str | None, Option(help="Domains to leave out. Default: each.")] = None,
    seeds: Annotated[str | None, Option(help="Such as 0,1,2.")] = None,
    tables: Annotated[str | None, Option(help="Such as table2,fvd_table5; or all.")] = None,
    figures: Annotated[str | None, Option(help="Such as figure3,fvd_figure4; or all.")] = None,
    skip: SkipUnreadable = False,
    pairs: SettingPairs = None,
    config: Config = None,
    cores: Annotated[int | None, Option(help="Default: all.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list the trainings left.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Compare methods by leaving each domain out, and print the table."""
    settings = collect_settings(None, preset, pairs, skip)
    if tables or figures:
        settings |= {"tables": tables or [], "figures": figures or []}
    text = redomain.run(
        data,
        workdir,
        methods=methods,
        targets=targets,
        seeds=seeds,
        settings=settings,
        cores=cores,
        dry_run=dry_run,
        overwrite=overwrite,
        config=config,
    )
    print(text, end="")
    if not dry_run:
        log_info(f"The full report is {workdir / 'results/report.html'}.")


def _collect_workflow_settings(
    workdir: Path, config: Path | None, preset: str | None, pairs: list[str] | None
) -> dict[str, Any]:
    """Apply the options on top of `config` or, without it, the workflow's latest settings."""
    from redomain.planning.plan_loader import read_latest_settings

    return {
        **({} if config else read_latest_settings(workdir)),
        **collect_settings(config, preset, pairs),
    }


@app.command()
def table(
    name: Annotated[
        str, Argument(help="table1 to table5, fvd_table1 to fvd_table5, or your own.")
    ] = "table1",
    workdir: Workdir = Path(),
    preset: Preset = None,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Render a table from the runs that finished, and mark those that did not."""
    settings = _collect_workflow_settings(workdir, config, preset, pairs)
    print(redomain.table(name, workdir, settings, overwrite), end="")


@app.command()
def figure(
    name: Annotated[str, Argument(help="figure1, 3 or 4; fvd_figure3, 4 or 5; or your own.")],
    workdir: Workdir = Path(),
    preset: Preset = None,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw a figure from finished runs, as PNG and PDF."""
    settings = _collect_workflow_settings(workdir, config, preset, pairs)
    print(redomain.figure(name, workdir, settings, overwrite))


@app.command()
def report(
    workdir: Workdir = Path(),
    preset: Preset = None,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Write all finished results to results/report.html."""
    settings = _collect_workflow_settings(workdir, config, preset, pairs)
    print(redomain.write_report(workdir, settings, overwrite))


@app.command()
def status(
    workdir: Workdir = Path(),
    preset: Preset = None,
    pairs: SettingPairs = None,
    config: Config = None,
) -> None:
    """Show what is done, running, stopped, failed and left."""
    settings = _collect_workflow_settings(workdir, config, preset, pairs)
    print(redomain.status(workdir, settings), end="")


@app.command()
def clean(
    workdir: Workdir = Path(),
    delete: Annotated[bool, Option("--delete", help="Delete the listed files.")] = False,
    all_unused: Annotated[
        bool, Option("--all-unused", help="Also those that only other settings use.")
    ] = False,
    preset: Preset = None,
    pairs: SettingPairs = None,
    config: Config = None,
) -> None:
    """List the results whose images, weights or code have changed since they were made."""
    settings = _collect_workflow_settings(workdir, config, preset, pairs)
    unused = redomain.clean(workdir, settings, delete, all_unused)
    for path in unused:
        print(path)
    outcome = "Removed." if delete else "Nothing was removed; --delete does that."
    kind = "unused" if all_unused else "outdated"
    log_info(f"{len(unused):,} {kind}, of {sum(unused.values()) / 1e6:,.1f} MB. {outcome}")
    if not all_unused:
        log_info("Results of other settings or unknown origin are kept. --all-unused lists those.")


@app.command()
def init(folder: Annotated[Path, Argument(help="The directory. Created if missing.")]) -> None:
    """Create a project directory for `snakemake` and `dvc repro`."""
    print(redomain.init(folder))
    log_info(
        "Edit params.yaml there, then run `snakemake --cores 8 results/table1.csv` or `dvc repro`."
    )
