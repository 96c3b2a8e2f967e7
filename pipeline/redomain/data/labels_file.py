"""Reads a labels file, redomain's or a user's, and joins it to images by path."""

import posixpath
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from redomain.artifacts import parquet
from redomain.artifacts.header_types import LabelsHeader
from redomain.data.listing import TEST_TARGET
from redomain.data.scan import check_spelling
from redomain.data.table_reader import raise_if_duplicated, read_rows
from redomain.errors import RedomainError, format_truncated_list
from redomain.utils.csv_writer import unescape_formula
from redomain.utils.filesystem import PathLike


class LabelsFile:
    """A parsed labels file. `rows` has `path` and `domain`, and any of the optional columns."""

    def __init__(self, file: PathLike) -> None:
        self.file = Path(file)
        if not self.file.is_file():
            raise RedomainError(f"There is no labels file {file}. Check the path.")
        self.header: LabelsHeader = {"labeller": self.file.name}
        if parquet.has_header(self.file):
            self.rows, self.header = parquet.read_table(self.file, "labels")
            return
        rows = read_rows(self.file, ["path", "domain"], ["class_name", "fitted", "sha256"])
        rows = rows.map(unescape_formula)
        rows["path"] = rows["path"].str.replace("\\", "/").map(posixpath.normpath)
        raise_if_duplicated(self.file, rows["path"])
        if "fitted" in rows:  # a redomain file that pandas or a spreadsheet saved again
            rows["fitted"] = ~rows["fitted"].str.lower().isin(["false", "0", "no"])
        numbers = pd.to_numeric(rows["domain"], errors="coerce").astype(float)
        is_integer = numbers.abs().lt(2**53) & numbers.eq(numbers.round())
        if is_integer.all():
            rows["domain"] = numbers.astype(int)
        elif is_integer.mean() > 0.8:  # `n/a` would get as large a share of each batch as a domain
            path, value = rows.loc[is_integer.idxmin(), ["path", "domain"]]
            raise RedomainError(
                f"{file} gives {path} the domain {value!r}. Give it a whole number."
            )
        else:
            check_spelling(file, "domains", set(rows["domain"]))
        self.rows = rows

    def index_by_path(self, data_paths: pd.Series | list[str]) -> pd.DataFrame:
        """Index the rows by their path in the data, without a directory prefix that all share."""
        paths, known_paths = self.rows["path"].tolist(), set(pd.Index(data_paths).tolist())
        first_path = paths[0] if paths else ""
        ends = (index + 1 for index, character in enumerate(first_path) if character == "/")
        starts = [
            0,
            *(end for end in ends if all(path.startswith(first_path[:end]) for path in paths)),
        ]
        start = max(starts, key=lambda start: sum(path[start:] in known_paths for path in paths))
        return self.rows.set_index(self.rows["path"].str[start:])

    def get_labelled_paths(self, data_paths: pd.Series, data: object, hint: str = "") -> pd.Index:
        """Return the labelled paths. Raise RedomainError if `data_paths` lacks one of them."""
        paths = self.index_by_path(data_paths).index
        if len(unknown_paths := paths.difference(data_paths)):
            raise RedomainError(
                f"{self.file} was made for other data: {data} lacks "
                f"{format_truncated_list(unknown_paths)}. {hint}".rstrip()
            )
        return paths

    def join(self, images: pd.DataFrame) -> pd.DataFrame:
        """Return the row of each of `images`. Raise RedomainError if one is absent or differs."""
        joined = self.index_by_path(images["path"]).reindex(images["path"])
        differences = {"lacks": joined["domain"].isna().to_numpy()}
        for column, problem in {
            "sha256": "has other content for",
            "class_name": "has another class for",
        }.items():
            if column in joined and column in images:
                differences[problem] = (
                    joined[column].fillna("").to_numpy() != images[column].to_numpy()
                )
        for problem, is_different in differences.items():
            if is_different.any():
                raise RedomainError(
                    f"{self.file} does not match the images: it {problem} "
                    f"{format_truncated_list(images['path'][is_different])}. "
                    "Label each of them, by its path in the data."
                )
        return joined

    def get_source_domains(self, split: pd.DataFrame, target: str | None) -> np.ndarray:
        """Return the domain, from 0, of each of the split's training and validation images.

        Raises:
            RedomainError: The labels were fitted on held-out images.
        """
        sources = split[split["role"].isin(["train", "val"])]
        domains = pd.factorize(self.join(sources)["domain"], sort=True)[0]
        leaked_paths = self._list_fitted_paths(sources, split.drop(sources.index))
        if not len(leaked_paths) or self._is_given(sources):
            return domains
        problem, hint = "was fitted on", f"Make the labels again with --exclude {target}."
        if target in (None, TEST_TARGET):
            target, hint = TEST_TARGET, "Make the labels again, from data with that test split."
        if "fitted" not in self.rows:
            problem = "lists"
            hint = (
                "Make the labels without those images. If they played no part, remove their "
                "rows, or mark them false in a column `fitted`."
            )
        raise RedomainError(
            f"{self.file} {problem} images of the target {target!r} or copies of them "
            f"({format_truncated_list(leaked_paths)}), which would leak into training. {hint}"
        )

    def _list_fitted_paths(self, sources: pd.DataFrame, held_out: pd.DataFrame) -> pd.Index:
        """Return the paths of the `held_out` images, and their copies, that were fitted on.

        Without the column `fitted`, every listed image counts as fitted.
        """
        rows = self.index_by_path(sources["path"]).drop(sources["path"], errors="ignore")
        rows = rows[rows["fitted"]] if "fitted" in rows else rows
        is_held_out = rows.index.isin(held_out["path"])
        if "sha256" in rows:
            is_held_out |= rows["sha256"].isin(held_out["sha256"]).to_numpy(bool)
        return rows.index[is_held_out]

    def _is_given(self, sources: pd.DataFrame) -> bool:
        """Whether the labels only repeat the given domains, and so were fitted on nothing."""
        if "format" in self.header:
            return self.header["labeller"] == "given"
        domains = pd.factorize(self.join(sources)["domain"])[0]
        return align_with_given(domains, pd.factorize(sources["domain"].fillna(""))[0])[1] == 0


def align_with_given(
    domains: np.ndarray, given: np.ndarray | None
) -> tuple[np.ndarray, float | None]:
    """Renumber `domains` from 0, in the order of the `given` domains that they match best.

    Returns:
        Each image's new domain, and the percentage of images outside the best one-to-one matching,
        which is None without `given`.
    """
    domains = np.unique(domains, return_inverse=True)[1]
    if given is None:
        return domains, None
    matches = match_domains(domains, given)
    rank = np.where(matches >= 0, matches, given.max() + 1)  # unmatched domains come last
    changed_percent = 100 * float(np.mean(matches[domains] != given))
    return rank.argsort(kind="stable").argsort()[domains], changed_percent


def match_domains(domains: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Return each domain's given one in the matching that moves the fewest images, or -1."""
    overlap = np.zeros((domains.max() + 1, given.max() + 1), int)
    np.add.at(overlap, (domains, given), 1)
    matched, matches = linear_sum_assignment(overlap, maximize=True)
    result = np.full(len(overlap), -1)
    result[matched] = matches
    return result
