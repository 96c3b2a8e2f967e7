"""Formats a table of strings as plain text, Markdown or LaTeX."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row terminator, `[` and `*` would be parsed as its options
    "*": "{*}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "λ": r"$\lambda$",
}
_LATEX_ACCENTED_LETTERS = "[À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿĆ-ďĚěŁ-ńŇňŐ-œŘ-ťŮ-űŹ-ž]"


@dataclass(frozen=True)
class TextTable:
    """A table of strings. Every markup format escapes them, as they can hold user-defined names.

    The HTML form is the macro `render_text_table` in templates/macros.html.jinja.
    """

    title: str
    rows: list[list[str]]  # the first row is the header
    name_column_count: int  # leading, left-aligned columns; the others hold numbers
    notes: list[str]
    best_cells: frozenset[tuple[int, int]] = frozenset()  # (row, column) indices, bold in LaTeX

    def to_text(self) -> str:
        """Return the table as plain text with aligned columns."""
        return self._format_with_tabulate(
            _escape_control_characters(self.title), "plain", _escape_control_characters
        )

    def to_markdown(self) -> str:
        """Return the table as GitHub Flavored Markdown."""
        return self._format_with_tabulate(
            f"**{_escape_markdown(self.title)}**", "pipe", _escape_markdown
        )

    def to_latex(self, label: str, caption: str) -> str:
        """Return a booktabs `table` environment, followed by the notes as comments.

        Args:
            label: The key for `\\ref`. Characters that a key cannot hold become hyphens.
            caption: Plain text.
        """
        cells = [list(map(_escape_latex, row)) for row in self.rows]
        for row_index, column_index in self.best_cells:
            cells[row_index][column_index] = rf"\textbf{{{cells[row_index][column_index]}}}"
        header, *body = (" & ".join(row) + r" \\" for row in cells)
        alignments = ("l" * self.name_column_count).ljust(len(self.rows[0]), "r")
        lines = [
            r"% Needs \usepackage{booktabs}. With graphicx, a wide table shrinks to fit.",
            r"\begin{table}",
            r"\centering\providecommand{\resizebox}[3]{#3}",
            rf"\caption{{{_escape_latex(caption)}}}",
            rf"\label{{{re.sub(r'[^A-Za-z0-9:_]', '-', label)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignments}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table}",
            *(f"% {_escape_control_characters(note)}" for note in self.notes),
        ]
        return "\n".join(lines) + "\n"

    def _format_with_tabulate(
        self, title: str, table_format: str, escape: Callable[[str], str]
    ) -> str:
        from tabulate import tabulate  # deferred: `--help` imports this module

        header, *body = (list(map(escape, row)) for row in self.rows)
        alignments = ["left"] * self.name_column_count
        alignments += ["right"] * (len(header) - len(alignments))
        # With number parsing, a class named 007 would become 7.
        grid = tabulate(body, header, table_format, disable_numparse=True, colalign=alignments)
        return "\n".join([title, "", grid, "", *map(escape, self.notes)]).rstrip() + "\n"


def _escape_control_characters(text: str) -> str:
    """Spell out control characters, which terminals and tabulate would interpret."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda match: ascii(match[0])[1:-1], text)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*<>|$&~]|\](?=[(\[])|\b_|_\b)", r"\\\1", _escape_control_characters(text))


def _escape_latex(text: str) -> str:
    return "".join(map(_escape_latex_character, unicodedata.normalize("NFC", text)))


def _escape_latex_character(character: str) -> str:
    if character in _LATEX_ESCAPES:
        return _LATEX_ESCAPES[character]
    # pdfLaTeX fails on a character that its default fonts lack, so print the code point.
    is_supported = " " <= character <= "~" or re.fullmatch(_LATEX_ACCENTED_LETTERS, character)
    return character if is_supported else f"{{[}}U+{ord(character):04X}]"
