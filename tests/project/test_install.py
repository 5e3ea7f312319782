"""The package installs outside the checkout, and declares its dependencies."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from itertools import chain

import pytest
from doc_examples import EXAMPLE_PATTERN
from helpers import ROOT


def run_pip(command, *arguments):
    options = ["--quiet", "--no-deps", *map(str, arguments)]
    subprocess.run([sys.executable, "-m", "pip", command, *options], check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_installed_package_runs_first_readme_example(source, tmp_path):
    if source == "wheel":
        run_pip("wheel", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    site_directory = tmp_path / "site"
    run_pip("install", "--target", site_directory, package)
    packages = {path.name for path in site_directory.iterdir() if "dist-info" not in path.name}
    assert packages == {"pplglm"}
    assert (site_directory / "pplglm" / "py.typed").exists()

    code, expected_output = EXAMPLE_PATTERN.search((ROOT / "README.md").read_text()).groups()
    result = subprocess.run(
        [sys.executable, "-c", code + "print(pg.__file__)"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site_directory)},
        capture_output=True,
        text=True,
    )
    output, _, location = result.stdout.strip().rpartition("\n")
    assert output.split() == expected_output.split(), result.stderr
    assert location.startswith(str(site_directory))


def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in requirements}
    sources = chain(*(ROOT.glob(f"{name}/**/*.py") for name in ("pplglm", "tests", "models")))
    imported = set()
    for node in chain(*(ast.walk(ast.parse(path.read_text())) for path in sources)):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.partition(".")[0])
    shared_test_modules = {path.stem for path in ROOT.glob("tests/*.py")}
    imported -= {*sys.stdlib_module_names, *shared_test_modules}
    assert {name.replace("sklearn", "scikit_learn") for name in imported} <= declared
