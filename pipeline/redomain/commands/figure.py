"""Draws a figure from finished runs."""

import textwrap
from pathlib import Path

from redomain.config.settings import Overrides
from redomain.errors import RedomainError
from redomain.planning import table_specs
from redomain.planning.plan import Row, list_input_jobs
from redomain.planning.plan_loader import load_plan
from redomain.reporting.aggregation import aggregate_rows
from redomain.reporting.figures import canvas, curves
from redomain.reporting.notes import describe_preset
from redomain.reporting.result_files import ResultFiles, replace_result_files
from redomain.reporting.staleness import compute_figure_digest
from redomain.utils.filesystem import PathLike, write_atomically


def figure(
    name: str, workdir: PathLike = ".", settings: Overrides | None = None, overwrite: bool = False
) -> Path:
    """Write the figure results/`name` as PNG and PDF, and return the path of the PNG.

    `settings` is as for `table`.

    Raises:
        RedomainError: If the runs that the figure needs have not finished.
    """
    name = Path(name).stem
    with load_plan(workdir, settings) as plan, canvas.use_style():
        spec = table_specs.find_spec("figure", name)
        rows = plan.get_rows_without_download(name)
        if spec.draw != "sweep" and not all(job.is_done for job in list_input_jobs(spec, rows)):
            raise RedomainError(
                f"The runs for {name} have not finished. Make them with `redomain run --figures "
                f"{name}`, or `snakemake --cores 8 results/{name}.png`."
            )
        with replace_result_files(plan, [name], overwrite):
            plot = _draw_figure(spec, rows)
            caption = textwrap.wrap(_build_caption(spec, rows), 110)
            plot.suptitle("\n".join([spec.title, *caption]), size=10)
            files, digest = ResultFiles(name, plan.directory), compute_figure_digest(plan, name)
            for file in reversed(files.paths):  # the PNG, which holds the digest, is written last
                with write_atomically(file) as temporary_path:
                    temporary_path.write_bytes(canvas.render_figure(plot, file.suffix[1:], digest))
        return files.main_file


def _draw_figure(spec: table_specs.TableSpec, rows: list[Row]) -> canvas.Figure:
    if spec.draw == "sweep":
        return curves.draw_sweep(spec, rows)
    from redomain.reporting.figures import embeddings, neighbours, toy  # these import torch

    draw_functions = {
        "toy": toy.draw_toy_example,
        "labeller_features": embeddings.draw_labeller_features,
        "model_features": embeddings.draw_model_features,
        "neighbours": neighbours.draw_neighbours,
    }
    return draw_functions[str(spec.draw)](spec, rows)


def _build_caption(spec: table_specs.TableSpec, rows: list[Row]) -> str:
    if not rows:
        return ""
    row, run = rows[0], rows[0].runs[0]
    fold_description = (
        "" if spec.draw == "sweep" else f"{row.data.name} without {run.target}, seed {run.seed}. "
    )
    if spec.draw == "labeller_features":
        return f"{fold_description}Preset {row.settings.preset}."
    return fold_description + describe_preset(aggregate_rows(spec, rows)[0])
