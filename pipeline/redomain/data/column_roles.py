"""Decides which column of a table has which role, from the settings and conventional names."""

import re
from dataclasses import asdict

import pandas as pd

from redomain.config.settings import Columns
from redomain.data.directory_walk import IMAGE_SUFFIXES
from redomain.data.embedded_images import list_image_columns
from redomain.data.listing import NO_COLUMN
from redomain.data.split_names import parse_split_name
from redomain.data.table_reader import Table, normalise_column_name
from redomain.errors import RedomainError, format_truncated_list

_PATH_NAMES = (  # in order of precedence
    *("path", "file_name", "filename", "filepath", "file_path", "filepaths", "image_path"),
    *("img_path", "img_filename", "image_filename", "image", "image_name", "img", "file"),
    *("image_id", "img_id", "id_code", "id"),
)
_CLASS_NAMES = ("class_name", "label", "labels", "class", "classname", "category", "target")
_SPLIT_NAMES = ("split", "partition", "subset", "set", "data_set")
_DETECTION_NAMES = {"bbox", "bboxes", "boxes", "xmin", "x_min", "objects", "encodedpixels"}
_NUMERIC_SPLITS = {"0": "train", "1": "val", "2": "test"}  # as in Waterbirds and CelebA
DIRECTORY_CLASS = "directory"  # the value of `columns.class_name` for the image's directory
_TEMPLATE_FIELD = re.compile(r"\{([^{}]+)\}")


class UnclearRolesError(RedomainError):
    """The path or class column of a table cannot be identified."""

    def __init__(self, table: Table, problem: str, path_column: str | None = None) -> None:
        names = format_truncated_list([*table.rows, *table.skipped_columns], 20) or "none"
        super().__init__(
            f"{table.file} {problem}. Its columns are: {names}. Name them path,class_name, or "
            f"give --set columns.path={path_column or 'COLUMN'} --set columns.class_name=COLUMN, "
            "and optionally columns.domain, columns.group and columns.split."
        )


def list_header_names(columns: Columns) -> set[str]:
    """Return the normalised names that a manifest's header may contain."""
    configured = (normalise_column_name(name) for name in asdict(columns).values() if name)
    return {*_PATH_NAMES, *_CLASS_NAMES, *asdict(columns), *configured}


def find_column(table: Table, name: str) -> str | None:
    """Return the column of `table` that is called `name`, ignoring case and separators."""
    names = [*table.rows, *table.skipped_columns]
    matches = [
        other for other in names if normalise_column_name(other) == normalise_column_name(name)
    ]
    if len(matches) > 1 and name not in matches:
        raise RedomainError(f"{table.file} has the columns {' and '.join(matches)}. Rename one.")
    return name if name in matches else next(iter(matches), None)


class ColumnRoles:
    """The values of each role in `table`. `used` collects the columns that supplied them.

    Raises:
        UnclearRolesError: A setting names a column that is absent, or no column has the paths.
    """

    def __init__(self, table: Table, columns: Columns) -> None:
        self.table, self.columns, self.rows = table, columns, table.rows
        self.used: dict[str, list[str]] = {}  # by role
        is_parquet = table.file.suffix.lower() == ".parquet"
        self._image_columns = list_image_columns(table.file) if is_parquet else []
        self.is_template = bool(_TEMPLATE_FIELD.search(columns.path or ""))
        self.path_column = str(columns.path) if self.is_template else self._find_path_column()
        self.has_embedded_images = self.path_column in self._image_columns
        self.used["path"] = [self.path_column]

    def get_path_values(self) -> pd.Series:
        """Return each row's reference to its image, which may lack directories or an extension."""
        if not self.is_template:
            return self.rows[self.path_column]
        values = pd.Series("", self.rows.index, "string")
        for index, part in enumerate(_TEMPLATE_FIELD.split(self.path_column)):
            values += self.rows[self._require_column("path", part)] if index % 2 else part
        return values

    def get_classes(self) -> pd.Series | None:
        """Return each row's class, "" if it has none, or None to take the image's directory.

        Raises:
            RedomainError: No single column has the class, or the table has detection data.
        """
        setting = self.columns.class_name
        if setting == DIRECTORY_CLASS and not find_column(self.table, setting):
            return None
        if setting:
            return self._use_column("class_name", self._require_column("class_name", setting))
        all_names = {*map(normalise_column_name, [*self.rows, *self.table.skipped_columns])}
        if "class_name" not in all_names and (names := all_names & _DETECTION_NAMES):
            raise build_detection_error(f"{self.table.file} has the column {min(names)}")
        candidates = self._find_text_columns(_CLASS_NAMES)
        if candidates and (len(candidates) == 1 or "class_name" in all_names):
            return self._use_column("class_name", candidates[0])
        role_names = {"domain", "group", *_SPLIT_NAMES}
        configured = {find_column(self.table, name) for name in vars(self.columns).values() if name}
        others = [
            name
            for name in self.rows
            if name not in (self.path_column, *configured)
            and normalise_column_name(name) not in role_names
        ]
        if not candidates and (classes := self._decode_one_hot(others)) is not None:
            self.used["class_name"] = others
            return classes
        # Kaggle's `id,breed`. In a metadata file, the other column could be any attribute.
        is_pair = len(self.rows.columns) == 2 and len(others) == 1 and self.path_column != "path"
        is_metadata = "metadata" in self.table.file.stem.lower()
        if is_pair and not is_metadata and self.rows[others[0]].duplicated().any():
            return self._use_column("class_name", others[0])
        problem = "has no column that is clearly the class"
        if not candidates and all_names.intersection(_CLASS_NAMES):
            problem = "has a list of classes in each row, but an image must have one class"
        raise UnclearRolesError(self.table, problem, self.path_column)

    def get_values(self, role: str) -> pd.Series:
        """Return each row's `role`, which is domain or group, or "" where there is none."""
        setting = getattr(self.columns, role)
        if setting and setting != NO_COLUMN:
            return self._use_column(role, self._require_column(role, setting))
        if not setting and (names := self._find_text_columns((role,))):
            return self._use_column(role, names[0])
        return pd.Series("", self.rows.index, "string")

    def get_splits(self) -> pd.Series | None:
        """Return each row's train, val, test or "", or None if no column has the split.

        Raises:
            RedomainError: A value is not a split name, or the numbers 0 and 1 are ambiguous.
        """
        setting = self.columns.split
        if setting == NO_COLUMN:
            return None
        names = [self._require_column("split", setting)] if setting else []
        for name in names or self._find_text_columns(_SPLIT_NAMES):
            values = {
                value: value.removesuffix(".0") for value in self.rows[name].unique() if value
            }
            splits = {
                value: parsed.split if (parsed := parse_split_name(text)) else None
                for value, text in values.items()
            }
            if not setting and normalise_column_name(name) != "split" and not all(splits.values()):
                continue
            hint = "Write train, val or test, or ignore the column with --set columns.split=none."
            splits = {key: splits[key] or _NUMERIC_SPLITS.get(values[key]) for key in values}
            if unknown := [repr(value) for value, split in splits.items() if not split]:
                raise RedomainError(
                    f"{self.table.file} has {format_truncated_list(unknown)} in the column {name}. "
                    f"{hint}"
                )
            if not setting and set(values.values()) == {"0", "1"}:
                raise RedomainError(
                    f"{self.table.file} has 0 and 1 in the column {name}, and 1 could be val or "
                    f"test. {hint} With --set columns.split={name}, 1 is val."
                )
            if splits:
                return self._use_column("split", name).map(splits | {"": ""})
        return None

    def _find_path_column(self) -> str:
        if self.columns.path:
            name = find_column(self.table, self.columns.path)
            is_image = name is not None and name in self._image_columns
            return str(name) if is_image else self._require_column("path", self.columns.path)
        names = self._find_text_columns(_PATH_NAMES)
        if names and normalise_column_name(names[0]) == "path":
            return names[0]
        if len(self._image_columns) == 1:
            return self._image_columns[0]
        file_columns = [
            name
            for name in (*names, *self.rows)
            if self.rows[name][:20].str.lower().str.endswith(IMAGE_SUFFIXES).any()
        ]
        # Kaggle's first column is the identifier, under many names.
        first_columns = list(self.rows)[:1] if len(self.rows.columns) == 2 else []
        if candidates := file_columns or names or first_columns:
            return candidates[0]
        raise UnclearRolesError(self.table, "has no column that is clearly the image's path")

    def _decode_one_hot(self, names: list[str]) -> pd.Series | None:
        """Return the classes of a table with one 0/1 column per class, such as Roboflow's."""
        if len(names) < 2 or not self.rows[names].isin(["0", "1", "0.0", "1.0"]).all(axis=None):
            return None
        is_one = self.rows[names].isin(["1", "1.0"])
        counts, is_roboflow = is_one.sum(axis=1), self.table.file.stem == "_classes"
        if is_roboflow and counts.gt(1).any():
            raise RedomainError(
                f"{self.table.file} is multi-label data: it gives "
                f"{self.get_path_values()[counts.idxmax()]} {counts.max()} classes. Give each "
                "image one class, or predict one column with --set columns.class_name=COLUMN."
            )
        if not is_roboflow and counts.ne(1).any():
            return None
        classes = is_one.idxmax(axis=1)
        return classes.where(counts.eq(1) & classes.ne("Unlabeled"), "")

    def _find_text_columns(self, names: tuple[str, ...]) -> list[str]:
        matches = (find_column(self.table, name) for name in names)
        return [name for name in matches if name and name in self.rows]

    def _require_column(self, role: str, name: str) -> str:
        if not (matches := self._find_text_columns((name,))):
            raise UnclearRolesError(self.table, f"has no text column {name!r} for columns.{role}")
        return matches[0]

    def _use_column(self, role: str, name: str) -> pd.Series:
        self.used[role] = [name]
        return self.rows[name]


def build_detection_error(evidence: str) -> RedomainError:
    """Return the error for detection or segmentation data, which `evidence` describes."""
    return RedomainError(
        f"{evidence}, so this is detection or segmentation data. redomain classifies whole images. "
        "Export the data for classification, or crop the objects into class directories."
    )
