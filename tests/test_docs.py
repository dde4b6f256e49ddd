"""The manual's examples run, each page from top to bottom."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import undertow as ut

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^( *)```python[ \t]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if BLOCK.search(page.read_text("utf-8"))
]


def program(text):
    """The page's blocks, on the lines that they have there, so that a traceback leads to them."""
    code = ""
    for block in BLOCK.finditer(text):
        gap = text.count("\n", 0, block.start(2)) - code.count("\n")
        code += "\n" * gap + textwrap.dedent(block[2])
    return code


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    if sys.platform == "win32" and "import mpi" in page.read_text("utf-8"):
        pytest.skip("MPICH has no wheel for Windows")
    script = tmp_path / f"page_{page.stem}.py"
    script.write_text(program(page.read_text("utf-8")), "utf-8")
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_listings_of_the_stages_are_what_inspect_shows(tmp_path):
    page = (ROOT / "docs/stages.md").read_text("utf-8")
    (script := tmp_path / "stages.py").write_text(program(page), "utf-8")
    listings = subprocess.check_output([sys.executable, script], text=True).strip().split("\n\n")
    assert len(listings) == 2
    assert all(listing in page for listing in listings)


def test_the_reference_has_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/reference.md").read_text("utf-8")))
    assert not set(ut.__all__) - words
