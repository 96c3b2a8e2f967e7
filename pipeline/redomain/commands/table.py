"""Renders a table from the existing scores, and marks the missing ones."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from redomain.config.settings import Overrides
from redomain.planning import table_specs
from redomain.planning.plan_loader import load_plan
from redomain.reporting.cells import KEY_COLUMNS
from redomain.reporting.result_files import replace_result_files
from redomain.reporting.run_curves import update_curves
from redomain.reporting.runs_csv import render_runs
from redomain.reporting.tables import TableRenderer
from redomain.utils.csv_writer import unescape_formula
from redomain.utils.filesystem import PathLike, write_text

if TYPE_CHECKING:
    import pandas as pd

# Their values may look like numbers, as for a domain named 007.
_TEXT_COLUMNS = (*KEY_COLUMNS, "dataset", "target", "data_fingerprint", "torch_version")


def table(
    name: str = "table1",
    workdir: PathLike = ".",
    settings: Overrides | None = None,
    overwrite: bool = False,
    as_frame: bool = False,
) -> str | pd.DataFrame:
    """Write the table results/`name` as CSV, Markdown and LaTeX, and the files about its runs.

    Args:
        name: The table's name. A directory or suffix is ignored.
        workdir: The directory that contains results/.
        settings: Defaults to those of the last workflow run, or to params.yaml if that is newer.
        overwrite: Whether to replace result files that redomain did not write.
        as_frame: Whether to return the rows of the CSV file as a DataFrame, instead of text.
    """
    name, text = Path(name).stem, ""
    with load_plan(workdir, settings) as plan:
        files, names = {}, [table_specs.RUNS]
        if name != table_specs.RUNS:
            table_specs.find_spec("table", name)
            renderer = TableRenderer(name, plan.get_rows_without_download(name))
            text = "\n".join(
                text_table.to_text() for text_table in renderer.build_measured_tables()
            )
            files, names = renderer.render_files(), [name, *names]
        with replace_result_files(plan, names, overwrite):
            for file, content in files.items():
                write_text(plan.directory / file, content)
            run_files = render_runs(plan)  # includes the table just written
            for file, content in run_files.items():
                write_text(plan.directory / file, content)
            update_curves(plan)
    return _parse_table((files | run_files)[Path(f"results/{name}.csv")]) if as_frame else text


def _parse_table(text: str) -> pd.DataFrame:
    import pandas as pd  # deferred: the text table does not need it

    types = dict.fromkeys(_TEXT_COLUMNS, str)
    rows = pd.read_csv(io.StringIO(text), dtype=types, keep_default_na=False, na_values="")
    for name in rows.select_dtypes("str"):
        rows[name] = rows[name].map(unescape_formula, na_action="ignore").astype("str")
    return rows.rename(columns=unescape_formula)
