"""A table of text, written for a terminal, a browser or LaTeX. Whatever it holds stays text."""

import html
import math
import textwrap
from dataclasses import dataclass, field

import pandas as pd

from ordjax.report.latex import escape


def number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "-"
    if value == 0 or min(1e-3, 10.0 ** (1 - digits)) <= abs(value) < 1e6:
        return f"{value:.{digits}f}"
    return f"{value:.2e}"


def p_value(value: float) -> str:
    if math.isnan(value):
        return "-"
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def _html_text(text: str) -> str:
    # A notebook would typeset whatever stands between two dollar signs.
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def _html_paragraph(lines: list[str]) -> str:
    return "<p>" + "<br>\n".join(map(_html_text, lines)) + "</p>" if lines else ""


@dataclass(frozen=True, repr=False)
class Grid:
    """Lines of text, a table, and notes. A row of one cell is a heading inside the table."""

    lines: list[str]
    header: list[list[str]]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    def to_text(self) -> str:
        full = [row for row in self.header + self.rows if len(row) > 1]
        widths = [max(map(len, column)) for column in zip(*full, strict=True)]

        def line(row: list[str]) -> str:
            label, *values = row
            if not values:
                return label.rstrip()
            cells = [value.rjust(width) for value, width in zip(values, widths[1:], strict=True)]
            return "  ".join(["", label.ljust(widths[0]), *cells]).rstrip()

        rule = "-" * (sum(widths) + 2 * len(widths))
        table = [rule, *map(line, self.header), rule, *map(line, self.rows), rule]
        wrapper = textwrap.TextWrapper(max(len(rule), 80), subsequent_indent="  ")
        return "\n".join([*self.lines, *table, *map(wrapper.fill, self.notes)])

    def to_html(self) -> str:
        def line(row: list[str], tag: str) -> str:
            left = 'style="text-align: left"'
            label, *values = map(_html_text, row)
            if not values:
                return f'<tr><th colspan="{len(self.header[0])}" {left}>{label}</th></tr>'
            cells = "".join(f"<{tag}>{value}</{tag}>" for value in values)
            return f"<tr><{tag} {left}>{label}</{tag}>{cells}</tr>"

        head = "\n".join(line(row, "th") for row in self.header)
        body = "\n".join(line(row, "td") for row in self.rows)
        table = f"<table>\n<thead>{head}</thead>\n<tbody>{body}</tbody>\n</table>"
        return f"<div>{_html_paragraph(self.lines)}\n{table}\n{_html_paragraph(self.notes)}</div>"

    def to_latex(self) -> str:
        """A tabular for the booktabs package, with the lines above it and the notes below.

        A character that pdflatex cannot set is shown by its code point, as in [U+4E2D].
        """
        columns = len(self.header[0])

        def paragraph(text: str) -> str:
            return escape(text) + r"\par"

        def line(row: list[str]) -> str:
            cells = " & ".join(map(escape, row))
            if len(row) > 1:
                return rf"{cells} \\"
            return rf"\multicolumn{{{columns}}}{{l}}{{\textit{{{cells}}}}} \\"

        table = [
            rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}",
            r"\toprule",
            *map(line, self.header),
            r"\midrule",
            *map(line, self.rows),
            r"\bottomrule",
            r"\end{tabular}\par",
        ]
        return "\n".join([*map(paragraph, self.lines), *table, *map(paragraph, self.notes)])

    def to_frame(self) -> pd.DataFrame:
        """The table's cells as text, without the lines and notes, to edit or to export."""
        width = len(self.header[0])
        return pd.DataFrame([row + [""] * (width - len(row)) for row in self.header + self.rows])

    __repr__ = __str__ = to_text
    _repr_html_ = to_html
