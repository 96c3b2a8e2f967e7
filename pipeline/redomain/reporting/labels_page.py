"""Builds the HTML page that `redomain inspect` writes for a labels file."""

import re
from dataclasses import dataclass

import pandas as pd
from sklearn.metrics import normalized_mutual_info_score

from redomain.artifacts.header_types import CandidateRecord, LabelsHeader
from redomain.data.image_cache import CachedImages
from redomain.data.labels_file import match_domains
from redomain.reporting.html import render_template
from redomain.reporting.page_parts import build_scatter_plot, encode_thumbnail
from redomain.steps.labels import format_shortcut

_MAX_THUMBNAILS_PER_SHEET = 36
_MAX_SHEETS = 24
_NMI_COLUMNS = {"classes": "class_name", "given domains": "given_domain"}
_SCORE_NAMES = {"shortcut": "errors explained"}
_ORIGIN_TERMS = {
    "late": "late layers",
    "middle": "middle layers",
    "early": "early layers",
    "pixels": "pixel statistics",
    "merged": "merged from more clusters",
}


@dataclass(frozen=True)
class _ContactSheet:
    title: str
    image_count: int  # of the whole group
    thumbnails: list[tuple[str, bytes]]  # path, JPEG


@dataclass(frozen=True)
class _Gallery:
    sheets: list[_ContactSheet]
    omitted_group_count: int


@dataclass(frozen=True)
class _GivenDomainComparison:
    counts: pd.DataFrame
    moved_count: int
    moved_gallery: _Gallery


def render_labels_page(
    title: str, header: LabelsHeader, rows: pd.DataFrame, points: pd.DataFrame, images: CachedImages
) -> str:
    """Return a self-contained HTML page that describes a labels file.

    Args:
        title: The page title.
        header: The header of the labels file.
        rows: One row per image, with `path`, `class_name`, `domain` and `given_domain`.
        points: A subset of `rows`, with the embedding coordinates `x` and `y`.
        images: The decoded images, addressed by the index of `rows`.
    """
    has_given_domains = rows["given_domain"].notna().all()
    domain_groups = {f"Domain {domain}": group for domain, group in rows.groupby("domain")}
    has_classes = rows["class_name"].nunique() > 1
    shortcut = header.get("shortcut")
    finding = format_shortcut(shortcut) if shortcut else None
    candidates = header.get("candidates")
    return render_template(
        "labels_page.html.jinja",
        title=title,
        image_count=len(rows),
        domain_count=rows["domain"].nunique(),
        labeller=header["labeller"],
        nmi_by_reference={
            reference: normalized_mutual_info_score(rows[column], rows["domain"])
            for reference, column in _NMI_COLUMNS.items()
            if rows[column].notna().all() and rows[column].nunique() > 1
        },
        note=header.get("note") if header.get("note") != finding else None,
        shortcut=shortcut,
        shortcut_finding=finding,
        domain_gallery=_build_gallery(domain_groups, images, _MAX_THUMBNAILS_PER_SHEET),
        counts_by_class=_count_by_domain(rows, "class_name") if has_classes else None,
        comparison=_compare_with_given_domains(rows, images) if has_given_domains else None,
        candidates=_tabulate_candidates(candidates, header["labeller"]) if candidates else None,
        plot=build_scatter_plot(points, points[["domain", "given_domain", "class_name"]]),
    )


def _build_gallery(
    groups: dict[str, pd.DataFrame], images: CachedImages, max_thumbnails: int
) -> _Gallery:
    """Build a contact sheet for each of the `_MAX_SHEETS` largest groups, keeping their order."""
    largest_titles = sorted(groups, key=lambda title: -len(groups[title]))[:_MAX_SHEETS]
    sheets = []
    for title in filter(largest_titles.__contains__, groups):
        group = groups[title]
        paths = group.sample(min(max_thumbnails, len(group)), random_state=0)["path"].sort_index()
        thumbnails = [(path, encode_thumbnail(images, index)) for index, path in paths.items()]
        sheets.append(_ContactSheet(title, len(group), thumbnails))
    return _Gallery(sheets, len(groups) - len(sheets))


def _compare_with_given_domains(rows: pd.DataFrame, images: CachedImages) -> _GivenDomainComparison:
    """Find the images outside the best one-to-one matching of new and given domains."""
    domain_codes = pd.factorize(rows["domain"], sort=True)[0]
    given_codes = pd.factorize(rows["given_domain"], sort=True)[0]
    moved_rows = rows[match_domains(domain_codes, given_codes)[domain_codes] != given_codes]
    groups = {
        f"From {given_domain} to domain {domain}": group
        for (given_domain, domain), group in moved_rows.groupby(["given_domain", "domain"])
    }
    return _GivenDomainComparison(
        counts=_count_by_domain(rows, "given_domain"),
        moved_count=len(moved_rows),
        moved_gallery=_build_gallery(groups, images, _MAX_THUMBNAILS_PER_SHEET // 3),
    )


def _count_by_domain(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    return pd.crosstab(rows[column], rows["domain"]).add_prefix("domain ").map("{:,}".format)


def _tabulate_candidates(candidates: list[CandidateRecord], labeller: str) -> pd.DataFrame:
    """List the chosen candidate first, and then the others from the highest score down."""
    rows = [
        {
            "found by": _describe_origin(candidate["origin"]),
            "domain sizes": ", ".join(f"{size:,}" for size in candidate["sizes"]),
            _SCORE_NAMES.get(labeller, "score"): candidate["score"],
            "H": candidate["H"],
            "chosen": candidate["chosen"],
            "order": -(candidate["score"] or 0),
        }
        for candidate in candidates
    ]
    table = pd.DataFrame(rows).dropna(axis=1, how="all")
    table = table.sort_values(["chosen", "order"], ascending=[False, True], kind="stable")
    names = [f"{index + 1}{', chosen' * is_chosen}" for index, is_chosen in table["chosen"].items()]
    table = table.drop(columns=["chosen", "order"]).set_axis(names).fillna("no pairs")
    return table.map(lambda value: value if isinstance(value, str) else f"{value:.4g}")


def _describe_origin(origin: str) -> str:
    """Spell out the views and steps in the origins of `style`'s candidates."""
    return re.sub(r"\w+", lambda word: _ORIGIN_TERMS.get(word[0], word[0]), origin)
