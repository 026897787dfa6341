"""The examples of the README and the manual run, and the reference is complete."""

import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import ordjax as oj

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("ignore::ordjax.OrdjaxWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow_after(2)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("Agg")
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    try:
        for block in BLOCK.finditer(text):
            # The blank lines give a traceback the page's own line numbers.
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
            exec(compile(source, str(page), "exec"), namespace)
    finally:
        plt.close("all")


def test_reference_names_everything_public():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    methods = [
        name
        for name, member in vars(oj.Fit).items()
        if inspect.isfunction(member) and not name.startswith("_")
    ]
    public = {"oj": oj.__all__, "core": oj.core.__all__, "fit": methods}
    names = {f"{owner}.{name}" for owner, own in public.items() for name in own}
    assert methods
    assert names - set(re.findall(r"`(\w+\.\w+)", text)) == set()
