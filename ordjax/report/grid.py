"""A table of text, written for a terminal, a browser or LaTeX. Whatever it holds stays text."""

import html
import math
import re
import textwrap
from dataclasses import dataclass, field

import pandas as pd

from ordjax.report.latex import escape

_GAP = "   "
"""Between the items of a line. A browser and LaTeX would close it up."""


def number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "-"
    if value == 0 or min(1e-3, 10.0 ** (1 - digits)) <= abs(value) < 1e6:
        return f"{value:.{digits}f}"
    return f"{value:.2e}"


def significant(value: float, digits: int = 3, precision: float = math.nan) -> str:
    """To so many significant digits, or to the second digit of `precision` if that is further.

    So the limits of a narrow interval differ, and a small limit is not shown as zero.
    """
    if not math.isfinite(value) or value == 0:
        return "-" if math.isnan(value) else f"{value:g}"
    power = _power(value, digits)
    if 0 < precision < math.inf:
        digits = min(max(digits, power - _power(precision, 2) + min(digits, 2)), 15)
        power = _power(value, digits)
    if not -5 <= power < 6:
        return f"{value:.{digits - 1}e}"
    return f"{value:,.{max(digits - 1 - power, 0)}f}"


def _power(value: float, digits: int) -> int:
    """Of ten, once the value is rounded."""
    return int(f"{value:.{digits - 1}e}".partition("e")[2])


def interval(lower: float, upper: float, digits: int = 3) -> str:
    if math.isnan(lower) or math.isnan(upper):
        return "-"
    return " to ".join(significant(limit, digits, upper - lower) for limit in (lower, upper))


def p_value(value: float) -> str:
    if math.isnan(value):
        return "-"
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def _plain(text: str) -> str:
    # Printing this sign fails under Windows' code pages.
    return text.replace("≥", ">=")


def _html_text(text: str) -> str:
    # A notebook would typeset whatever stands between two dollar signs.
    return html.escape(text).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")


def _html_paragraph(lines: list[str]) -> str:
    text = "<br>\n".join(map(_html_text, lines)).replace(_GAP, "&emsp;")
    return f"<p>{text}</p>" if lines else ""


class Detail(str):
    """A row's label that is set in, under the last label that is not."""


@dataclass(frozen=True, repr=False)
class Grid:
    """Lines of text, a table, and notes.

    A row is a label and its cells. If it has fewer than the last row of the header, each spans
    several columns. If it has none, it is the heading of a section.
    """

    lines: list[str]
    header: list[list[str]]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)

    @property
    def _width(self) -> int:
        return len(self.header[-1]) - 1

    def _span(self, row: list[str]) -> int:
        return self._width // (len(row) - 1)

    def to_text(self) -> str:
        def plain(row: list[str]) -> list[str]:
            label, *cells = row
            return list(map(_plain, ["  " * isinstance(label, Detail) + label, *cells]))

        header, rows = list(map(plain, self.header)), list(map(plain, self.rows))
        full = sorted((row for row in header + rows if len(row) > 1), key=self._span)
        first, widths = max(len(row[0]) for row in full), [0] * self._width

        def room(start: int, span: int) -> int:
            return sum(widths[start : start + span]) + 2 * (span - 1)

        for row in full:
            for i, cell in enumerate(row[1:]):
                span = self._span(row)
                widths[i * span] += max(len(cell) - room(i * span, span), 0)

        def line(row: list[str], rules: bool = False) -> str:
            if len(row) == 1:
                return row[0].rstrip()
            span = self._span(row)
            align = str.rjust if span == 1 else str.center
            rooms = (room(i, span) for i in range(0, self._width, span))
            cells = ("-" * n if rules else align(c, n) for c, n in zip(row[1:], rooms, strict=True))
            return "  ".join(["", row[0].ljust(first), *cells]).rstrip()

        rule = "-" * (first + sum(widths) + 2 * (1 + self._width))
        spanned = [line(row, rules) for row in header[:-1] for rules in (False, True)]
        table = [rule, *spanned, line(header[-1]), rule, *map(line, rows), rule]
        wrapper = textwrap.TextWrapper(max(len(rule), 80), subsequent_indent="  ")
        return "\n".join([*self.lines, *table, *map(wrapper.fill, map(_plain, self.notes))])

    def to_html(self) -> str:
        def line(row: list[str], tag: str) -> str:
            left = "text-align: left" + "; padding-left: 2em" * isinstance(row[0], Detail)
            label, *values = map(_html_text, row)
            if not values:
                return f'<tr><th colspan="{1 + self._width}" style="{left}">{label}</th></tr>'
            span = self._span(row)
            spanned = f' colspan="{span}" style="text-align: center"' * (span > 1)
            cells = "".join(f"<{tag}{spanned}>{value}</{tag}>" for value in values)
            return f'<tr><{tag} style="{left}">{label}</{tag}>{cells}</tr>'

        head = "\n".join(line(row, "th") for row in self.header)
        body = "\n".join(line(row, "td") for row in self.rows)
        table = f"<table>\n<thead>{head}</thead>\n<tbody>{body}</tbody>\n</table>"
        return f"<div>{_html_paragraph(self.lines)}\n{table}\n{_html_paragraph(self.notes)}</div>"

    def to_latex(self) -> str:
        """A tabular for the booktabs package, with the lines above it and the notes below.

        In a document that loads graphicx, a table wider than the text is scaled to fit.
        A character that pdflatex cannot set is shown by its code point, as in [U+4E2D].
        """

        def paragraph(text: str) -> str:
            spaced = escape(text).replace(_GAP, r"\quad ")
            return rf"\noindent{{\small {spaced}\par}}"

        def line(row: list[str]) -> str:
            label, *cells = map(escape, row)
            if not cells:
                return rf"\multicolumn{{{1 + self._width}}}{{l}}{{\textit{{{label}}}}} \\"
            cells = [re.sub(r"(?<!\S)-(?=\d)", "$-$", cell) for cell in cells]
            if (span := self._span(row)) > 1:
                cells = [rf"\multicolumn{{{span}}}{{c}}{{{cell}}}" for cell in cells]
            return " & ".join([r"\quad " * isinstance(row[0], Detail) + label, *cells]) + r" \\"

        def underlined(row: list[str]) -> str:
            starts = range(2, self._width + 2, span := self._span(row))
            return line(row) + "".join(rf" \cmidrule(lr){{{i}-{i + span - 1}}}" for i in starts)

        table = [
            r"\noindent{\sbox0{%",
            rf"\begin{{tabular}}{{l{'r' * self._width}}}",
            r"\toprule",
            *map(underlined, self.header[:-1]),
            line(self.header[-1]),
            r"\midrule",
            *map(line, self.rows),
            r"\bottomrule",
            r"\end{tabular}}%",
            r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\box0}}\fi\fi",
            r"\usebox0}\par\smallskip",
        ]
        return "\n".join([*map(paragraph, self.lines), *table, *map(paragraph, self.notes)])

    def to_frame(self) -> pd.DataFrame:
        """The cells as text, to edit or to export, without the lines and notes.

        The columns are the header's, and the index is the section and the term.
        """
        section, term, keys, cells = "", "", [], []
        for row in self.rows:
            label, *values = row
            if not values:
                section = label
                continue
            term = term if isinstance(label, Detail) else label
            if any(values):
                keys.append((section, f"{term}: {label}" if isinstance(label, Detail) else label))
                cells.append(
                    [c for value in values for c in (value, *[""] * (self._span(row) - 1))]
                )
        titles = [pd.Index(row[1:]).repeat(self._span(row)) for row in self.header]
        columns = pd.MultiIndex.from_arrays(titles) if len(titles) > 1 else titles[0]
        return pd.DataFrame(
            cells, pd.MultiIndex.from_tuples(keys, names=["section", "term"]), columns
        )

    __repr__ = __str__ = to_text
    _repr_html_ = to_html
