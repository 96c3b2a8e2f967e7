"""Loads table and figure specifications from workflow/tables, workflow/figures and custom/."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_args

from redomain import custom
from redomain.config import yaml_io
from redomain.errors import RedomainError, build_unknown_name_error
from redomain.kinds import coerce_value
from redomain.locations import WORKFLOW

FigureKind = Literal["sweep", "toy", "labeller_features", "model_features", "neighbours"]
Kind = Literal["table", "figure"]
RUNS, REPORT = "runs", "report"  # file stems in results/, so no table may have these names
_ROW_KEYS = ("method", "name", "settings", "sweep")


@dataclass(frozen=True)
class RowSpec:
    """One row of a table specification. A sweep expands to one row per grid point."""

    method: str  # `method` or `method+labeller`
    variant: str = ""  # the display text that distinguishes rows of the same method
    settings: dict[str, Any] = field(default_factory=dict)
    sweep_point: tuple[str, str] | None = None  # the axis name and value, in a sweep of one setting


@dataclass(frozen=True)
class TableSpec:
    """A table's YAML file. A figure is a table with `draw` set."""

    title: str = "Accuracy on each unseen domain"
    rows: tuple[RowSpec, ...] = ()
    demo_rows: tuple[RowSpec, ...] = ()  # for the demo preset, if `rows` would need a download
    data: tuple[str, ...] = ("pacs",)  # overridden by the setting `data`
    protocol: str | None = None  # applies only in presets that set a protocol
    settings: dict[str, Any] = field(default_factory=dict)  # for all rows; the user's override them
    labeller: str | None = None  # the rows' default; overridden by the setting `labeller`
    compare_with: str | None = None  # the baseline labeller for each method's gain
    in_domain: bool = False  # whether to show the source-domain accuracy too
    group_metrics: bool = False  # whether to show minority, majority and worst-group accuracy
    draws_shortcut: bool = False  # whether to draw a list with a shortcut, without a test split
    follows_methods: bool = False  # whether the setting `methods` selects the rows
    published: str | None = None  # the table in reporting/published.csv to compare with
    draw: FigureKind | None = None

    @property
    def shows_scores(self) -> bool:
        """Whether it aggregates scores. Other figures use only the first target and seed."""
        return self.draw in (None, "sweep")


@custom.cache
def load_table_specs() -> dict[str, TableSpec]:
    """Return the built-in and custom table and figure specifications, by name.

    Raises:
        RedomainError: A file is invalid, or its name is reserved or a duplicate.
    """
    builtin_files = [  # HTCL's, then FVD's, then the others
        file
        for directory in ("tables", "figures")
        for file in sorted(
            WORKFLOW.glob(f"{directory}/*.yaml"),
            key=lambda file: (not file.stem.startswith(directory.removesuffix("s")), file),
        )
    ]
    custom_files = [
        file
        for file in custom.get_directory().glob("[!._]*")
        if file.suffix.lower() in custom.TABLE_SUFFIXES
    ]
    values_by_name: dict[str, dict[str, Any]] = {}
    specs = {}
    for file, values in _read_in_inheritance_order([*builtin_files, *sorted(custom_files)]):
        if file.stem in (*values_by_name, RUNS, REPORT, "trials", "all"):
            raise RedomainError(f"{file} has a name that is taken: {file.stem!r}. Rename the file.")
        try:
            if base_name := values.pop("like", None):
                if str(base_name) not in values_by_name:
                    raise build_unknown_name_error("`like` table", str(base_name), values_by_name)
                values = values_by_name[base_name] | {"published": None} | values
            values_by_name[file.stem], specs[file.stem] = values, _parse_table(values)
        except RedomainError as error:
            raise RedomainError(f"In {file}: {error}") from None
    return specs


def list_names(kind: Kind) -> list[str]:
    """Return the names of all tables, or of all figures."""
    is_figure = kind == "figure"
    return [name for name, spec in load_table_specs().items() if bool(spec.draw) == is_figure]


def expand_all(kind: Kind) -> list[str]:
    """Return the names that `all` stands for. It omits `draws_shortcut`, which needs domains."""
    return [name for name in list_names(kind) if not load_table_specs()[name].draws_shortcut]


def find_spec(kind: Kind, name: str) -> TableSpec:
    """Return the specification of the table or figure `name`.

    Raises:
        RedomainError: No specification of this `kind` has that name.
    """
    if name not in list_names(kind):
        error = build_unknown_name_error(kind, name, list_names(kind))
        raise RedomainError(f"{error} Put custom {kind}s in {custom.get_directory()}.")
    return load_table_specs()[name]


def get_main_file(name: str) -> Path:
    """Return the primary output of `name`: a figure's PNG file or a table's CSV file."""
    return Path(f"results/{name}.{'png' if load_table_specs()[name].draw else 'csv'}")


def _read_in_inheritance_order(files: list[Path]) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield each file and its values, after the file that its `like` names. Cycles come last."""
    pending = {file: yaml_io.read_nested_settings(file) for file in files}
    while pending:
        names = {file.stem for file in pending}
        ready_files = (file for file in pending if str(pending[file].get("like")) not in names)
        file = next(ready_files, next(iter(pending)))
        yield file, pending.pop(file)


def _parse_table(values: Mapping[str, Any]) -> TableSpec:
    field_types = {spec_field.name: spec_field.type for spec_field in fields(TableSpec)}
    parsed_values: dict[str, Any] = {}
    for key, value in values.items():
        if key not in field_types:
            raise build_unknown_name_error("key", str(key), [*field_types, "like"])
        if value is None:
            continue
        if key in ("rows", "demo_rows"):
            rows = value.split(",") if isinstance(value, str) else value
            rows = rows if isinstance(rows, list) else [rows]
            parsed_values[key] = tuple(spec for row in rows if row for spec in _expand_row(row))
        elif key == "settings":
            parsed_values[key] = _parse_settings(key, value)
        else:
            parsed_values[key] = coerce_value(key, value, field_types[key])
    table = TableSpec(**parsed_values)
    if not table.rows and table.draw != "toy":
        raise RedomainError("The table has no rows. Set `rows`, as in `rows: [erm, coral+style]`.")
    if table.draw == "sweep" and not any(spec.sweep_point for spec in table.rows):
        raise RedomainError(
            "`draw: sweep` requires a row with a `sweep` of one setting. "
            f"Add one, or set `draw` to one of {get_args(FigureKind)[2:]}."
        )
    return table


def _expand_row(row: Any) -> Iterator[RowSpec]:
    """Yield one specification per point of the row's sweep, or one if it has no sweep.

    `row` is a string such as `coral+htcl`, or a mapping of `_ROW_KEYS` that includes `method`.
    """
    row = row if isinstance(row, dict) else {"method": row}
    for key in row.keys() - _ROW_KEYS:
        raise build_unknown_name_error("key of a row", str(key), _ROW_KEYS)
    if not row.get("method"):
        raise RedomainError(f"The row {row} names no method. Add one, as in `method: erm`.")
    method, name = (coerce_value(key, row.get(key) or "", str) for key in ("method", "name"))
    fixed_settings, sweep = (_parse_settings(key, row.get(key)) for key in ("settings", "sweep"))
    axes = (coerce_value(key, values, tuple[str, ...]) for key, values in sweep.items())
    for values in product(*axes):
        point = dict(zip(sweep, values, strict=True))
        settings = fixed_settings | point
        description = ", ".join(f"{key}={value}" for key, value in settings.items())
        if len(point) == 1:
            axis_name = name or next(iter(point))
            variant = f"{name}={values[0]}" if name else description
            yield RowSpec(method, variant, settings, (axis_name, values[0]))
        else:
            yield RowSpec(method, name if name and not point else description, settings)


def _parse_settings(key: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise RedomainError(
            f"`{key}` must be settings, such as `{{train.steps: 100}}`, but is {value!r}."
        )
    return yaml_io.flatten_settings(value or {})
