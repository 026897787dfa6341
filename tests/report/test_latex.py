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


@pytest.mark.parametrize("label", ESCAPED.keys(), ids=range(len(ESCAPED)))
def test_labels_are_escaped(label):
    assert f"\n{ESCAPED[label]} & 1 \\\\\n" in Grid([], [["", "n"]], [[label, "1"]]).to_latex()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("encoding", ["OT1", "T1"])
def test_any_label_compiles(encoding, tmp_path):
    every = "".join(map(chr, [*range(0x500), *range(0x1D00, 0x2400), *range(0xFB00, 0xFB07)]))
    labels = [*ESCAPED, "[0, 1)", "*", "", *(every[i : i + 20] for i in range(0, len(every), 20))]
    rows = [row for label in labels for row in ([label, label], [label])]
    table = Grid(labels, [["[", "*"]], rows, labels).to_latex()
    preamble = (
        rf"\documentclass{{article}}\usepackage[{encoding}]{{fontenc}}\usepackage{{booktabs}}"
    )
    (tmp_path / "table.tex").write_text(
        f"{preamble}\\begin{{document}}\n{table}\n\\end{{document}}", "ascii"
    )
    command = ["pdflatex", "-draftmode", "-halt-on-error", "-interaction=batchmode", "table.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    log = (tmp_path / "table.log").read_text("latin-1")
    assert done.returncode == 0, log[-1000:]
    assert "Missing character" not in log
