"""The jobs of a random search. Only the workflow calls them, so `--help` does not list them."""

from pathlib import Path
from typing import Annotated

from typer import Option

from redomain.cli.application import (
    Config,
    Data,
    Out,
    Overwrite,
    SettingPairs,
    app,
    collect_settings,
)


@app.command(hidden=True)
def trial(
    data: Data,
    out: Out,
    split: Annotated[Path, Option()],
    labels: Annotated[Path, Option()],
    method: Annotated[str, Option()],
    scratch: Annotated[Path, Option()],
    prefix: Annotated[str, Option(help="The start of the names of the trials' files.")],
    default_model: Annotated[Path, Option(help="The model file of trial 0.")],
    index: Annotated[int | None, Option(help="The trial to run. Default: select one.")] = None,
    pairs: SettingPairs = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the record of one trial or, without --index, the model of the best trial."""
    from redomain.artifacts.overwrite import check_replaceable
    from redomain.artifacts.trial_files import TrialFiles
    from redomain.steps.select_trial import select_trial
    from redomain.steps.trial import TrialRunner

    check_replaceable(out, {}, overwrite)
    settings, files = collect_settings(config, None, pairs), TrialFiles(prefix, default_model)
    runner = TrialRunner(data, split, labels, method, settings, scratch, files)
    if index is None:
        select_trial(runner, out)
    else:
        runner.run_planned_trial(index)
