"""Tables for LaTeX, whatever their labels."""

import shutil
import subprocess

import pytest

from ordjax.report.grid import Grid

ESCAPED = {
    "a--b,,c---": "a-{}-b,{},c-{}-{}-",
    "!`'\"": r"!\textasciigrave{}\textquotesingle{}\texttt{\char34}",
    "<<[*": r"\textless{}\textless{}{[}{*}",
    "≥5 µg": r"\ensuremath{\geq}5 \ensuremath{\mu}g",
    "β±m²": r"\ensuremath{\beta}\ensuremath{\pm}m\textsuperscript{2}",
    "Öe\u0301ß": r"\"{O}\'{e}{\ss}",
    "1½ ệ": r"1\ensuremath{\frac{1}{2}} \d{\^{e}}",
    "a\r\n\n\f\tb": "a     b",
    "中😀\0й": "{[}U+4E2D{]}{[}U+1F600{]}{[}U+0000{]}{[}U+0439{]}",
}


def compiled(table, preamble, folder):
    """The log of pdflatex."""
    body = f"\\begin{{document}}\n{table.to_latex()}\n\\end{{document}}"
    (folder / "table.tex").write_text(rf"\documentclass{{article}}{preamble}{body}", "ascii")
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=batchmode", "table.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True)
    log = (folder / "table.log").read_text("latin-1")
    assert done.returncode == 0, log[-1000:]
    return log


@pytest.mark.parametrize("label", ESCAPED.keys(), ids=range(len(ESCAPED)))
def test_labels_are_escaped(label):
    assert f"\n{ESCAPED[label]} & 1 \\\\\n" in Grid([], [["", "n"]], [[label, "1"]]).to_latex()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("encoding", ["OT1", "T1"])
def test_any_label_compiles(encoding, tmp_path):
    every = "".join(map(chr, [*range(0x500), *range(0x1D00, 0x2400), *range(0xFB00, 0xFB07)]))
    labels = [*ESCAPED, "[0, 1)", "*", "", *(every[i : i + 20] for i in range(0, len(every), 20))]
    rows = [row for label in labels for row in ([label, label], [label])]
    preamble = rf"\usepackage[{encoding}]{{fontenc}}\usepackage{{booktabs}}"
    log = compiled(Grid(labels, [["[", "*"]], rows, labels), preamble, tmp_path)
    assert "Missing character" not in log


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize(("packages", "fits"), [("booktabs", False), ("booktabs,graphicx", True)])
def test_a_wide_table_is_scaled_to_the_text(packages, fits, tmp_path):
    table = Grid(["A line"], [["", *"abcdefgh"]], [["x", *["0.123 to 4.567"] * 8]], ["A note"])
    log = compiled(table, rf"\usepackage{{{packages}}}", tmp_path)
    assert ("Overfull" not in log) == fits
