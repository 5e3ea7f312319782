"""Each notebook reaches its headline result without pplglm, and solves its exercises."""

import ast
import re

import nbclient
import nbformat
import pytest
from helpers import ROOT

NOTEBOOK_PATHS = sorted(ROOT.glob("notebooks/*.ipynb"))
IMPORT_CHECK_SOURCE = """
import sys
assert "pplglm" not in sys.modules, "pplglm is imported before the end of the headline cell"
"""
ABSOLUTE_PATH_PATTERN = re.compile(r"(?<![\w/<:])/[\w.-]+/[\w.-]+|\b[A-Z]:\\")
PROGRESS_BAR_PATTERN = re.compile(r"\r|%\||it/s")


@pytest.fixture(params=NOTEBOOK_PATHS, ids=lambda path: path.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def find_tagged_indices(notebook, tag):
    return [
        index
        for index, cell in enumerate(notebook.cells)
        if cell.cell_type == "code" and tag in cell.metadata.get("tags", [])
    ]


def find_headline_index(notebook):
    indices = find_tagged_indices(notebook, "headline")
    assert len(indices) == 1, f"expected one cell tagged 'headline', found {len(indices)}"
    return indices[0]


def get_outputs(cells):
    return [output for cell in cells for output in cell.get("outputs", [])]


def count_images(cells):
    return sum("image/png" in output.get("data", {}) for output in get_outputs(cells))


def has_printed_output(cell):
    return any(output.get("name") == "stdout" for output in cell.outputs)


def parse_code(cells):
    return ast.parse("\n".join(cell.source for cell in cells if cell.cell_type == "code"))


def find_calls(tree, function_name):
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func) == function_name]


def has_assertion(cell):
    tree = parse_code([cell])
    has_statement = any(isinstance(node, ast.Assert) for node in ast.walk(tree))
    return has_statement or bool(find_calls(tree, "np.testing.assert_allclose"))


def is_numpyro_model(node):
    """Return whether ``node`` defines a function with latent and observed sample sites."""
    if not isinstance(node, ast.FunctionDef):
        return False
    sites = find_calls(node, "numpyro.sample")
    is_observed = [any(keyword.arg == "obs" for keyword in site.keywords) for site in sites]
    return any(is_observed) and not all(is_observed)


def test_notebook_directory_is_not_empty():
    assert NOTEBOOK_PATHS


@pytest.mark.slow
def test_notebook_runs_to_headline_without_pplglm_and_stores_all_images(notebook):
    stored_image_count = count_images(notebook.cells)
    import_check = nbformat.v4.new_code_cell(IMPORT_CHECK_SOURCE)
    notebook.cells.insert(find_headline_index(notebook) + 1, import_check)

    nbclient.execute(notebook, cwd=ROOT / "notebooks", timeout=120)

    assert import_check.execution_count is not None
    assert count_images(notebook.cells) == stored_image_count > 0


def test_cells_up_to_headline_define_numpyro_model_and_print_result(notebook):
    cells = notebook.cells[: find_headline_index(notebook) + 1]
    tree = parse_code(cells)
    assert any(is_numpyro_model(node) for node in ast.walk(tree))
    assert find_calls(tree, "SVI") or find_calls(tree, "NUTS")
    assert has_printed_output(cells[-1])


def test_first_code_cell_after_headline_checks_agreement_with_pplglm(notebook):
    later_cells = notebook.cells[find_headline_index(notebook) + 1 :]
    cell = next(cell for cell in later_cells if cell.cell_type == "code")
    assert "import pplglm" in cell.source
    assert has_assertion(cell)


def test_each_exercise_has_solution_that_prints_and_asserts(notebook):
    markdown = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    exercise_section = markdown.partition("## Exercises")[2].partition("## Solutions")[0]
    exercise_count = len(re.findall(r"^\d+\. ", exercise_section, flags=re.MULTILINE))
    solution_indices = find_tagged_indices(notebook, "solution")

    assert len(solution_indices) == exercise_count > 0
    for number, index in enumerate(solution_indices, start=1):
        assert f"**Exercise {number}.**" in notebook.cells[index - 1].source
        assert has_printed_output(notebook.cells[index])
        assert has_assertion(notebook.cells[index])


def test_stored_outputs_have_no_warnings_paths_or_progress_bars(notebook):
    for output in get_outputs(notebook.cells):
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        assert output.output_type != "error"
        assert output.get("name") != "stderr", text
        assert not ABSOLUTE_PATH_PATTERN.search(text), text
        assert not PROGRESS_BAR_PATTERN.search(text), text
