"""A table of text, written for a terminal, a browser or LaTeX. Whatever it holds stays text."""

import html
import math
import textwrap
from dataclasses import dataclass, field
from itertools import starmap

_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "\n": " "}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
)


def number(value: float, digits: int = 4) -> str:
    if math.isnan(value):
        return "-"
    return (
        f"{value:.{digits}f}"
        if value == 0 or min(1e-3, 10.0 ** (1 - digits)) <= abs(value) < 1e6
        else f"{value:.2e}"
    )


def p_value(value: float) -> str:
    return "-" if math.isnan(value) else "<0.001" if value < 0.001 else f"{value:.3f}"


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
            cells = (
                starmap(str.rjust, zip(row[1:], widths[1:], strict=True)) if len(row) > 1 else ()
            )
            return "  ".join(
                ["  " + row[0].ljust(widths[0]) if len(row) > 1 else row[0], *cells]
            ).rstrip()

        rule = "-" * (sum(widths) + 2 * len(widths))
        notes = [
            textwrap.fill(note, max(len(rule), 80), subsequent_indent="  ") for note in self.notes
        ]
        return "\n".join(
            [*self.lines, rule, *map(line, self.header), rule, *map(line, self.rows), rule, *notes]
        )

    def to_html(self) -> str:
        def text(value: str) -> str:
            # A notebook would typeset whatever stands between two dollar signs.
            return (
                html.escape(value).replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
            )

        def line(row: list[str], tag: str) -> str:
            left = ' style="text-align: left"'
            if len(row) == 1:
                return f'<tr><th colspan="{len(self.header[0])}"{left}>{text(row[0])}</th></tr>'
            return (
                "<tr>"
                + "".join(
                    f"<{tag}{left * (not i)}>{text(cell)}</{tag}>" for i, cell in enumerate(row)
                )
                + "</tr>"
            )

        head, body = (
            "\n".join(line(row, tag) for row in rows)
            for rows, tag in ((self.header, "th"), (self.rows, "td"))
        )
        above, below = (
            "<p>" + "<br>\n".join(map(text, lines)) + "</p>" if lines else ""
            for lines in (self.lines, self.notes)
        )
        table = f"<table>\n<thead>{head}</thead>\n<tbody>{body}</tbody>\n</table>"
        return f"<div>{above}\n{table}\n{below}</div>"

    def to_latex(self) -> str:
        """A tabular for the booktabs package, with the lines above it and the notes below."""
        columns = len(self.header[0])

        def line(row: list[str]) -> str:
            cells = " & ".join(cell.translate(_LATEX) for cell in row)
            return (
                cells if len(row) > 1 else rf"\multicolumn{{{columns}}}{{l}}{{\textit{{{cells}}}}}"
            ) + r" \\"

        above, below = (
            [text.translate(_LATEX) + r"\par" for text in lines]
            for lines in (self.lines, self.notes)
        )
        body = [
            r"\toprule",
            *map(line, self.header),
            r"\midrule",
            *map(line, self.rows),
            r"\bottomrule",
        ]
        return "\n".join(
            [
                *above,
                rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}",
                *body,
                r"\end{tabular}\par",
                *below,
            ]
        )

    __repr__ = __str__ = to_text
    _repr_html_ = to_html
