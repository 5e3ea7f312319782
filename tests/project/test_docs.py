"""The examples in the manual run, and their stored output is current."""

import re
import runpy

import matplotlib.pyplot as plt
import pytest
from doc_examples import EXAMPLE_PATTERN
from helpers import ROOT

import pplglm as pg

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE_PAGES = [page for page in PAGES if "```python" in page.read_text()]


def get_test_id(path):
    return path.stem


@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=get_test_id)
def test_example_output_matches_documented_output(page, capsys):
    variables = {}
    for code, expected_output in EXAMPLE_PATTERN.findall(page.read_text()):
        exec(code, variables)
        assert capsys.readouterr().out.split() == expected_output.split()
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=get_test_id)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_api_page_is_current_and_lists_all_public_names():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["render_page"]()
    assert page == (ROOT / "docs" / "api.md").read_text(), "run `make docs`"
    assert [name for name in pg.__all__ if f"`pg.{name}" not in page] == []
