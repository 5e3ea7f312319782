"""A saved file contains no row-level data, and its size is linear in the level count."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from saved_fit_cases import FIT_CASES, create_frame, create_wide_matrix

import pplglm as pg

pytestmark = pytest.mark.filterwarnings("ignore:The file contains no code")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.json"


@pytest.mark.parametrize("case_name", ["linear", "wide", "two_way", "groups", "own_code", "lasso"])
def test_file_contains_no_row_values(case_name, path):
    data = create_frame()
    FIT_CASES[case_name](data).save(path)
    saved_values = np.array(re.findall(r"-?\d+\.\d{9,}", path.read_text()), float)
    row_values = np.append(data[["x", "y", "cost"]][1:], create_wide_matrix(data[:12]))
    assert not np.isclose(saved_values[:, None], row_values, rtol=1e-11, atol=0).any()
    if case_name == "wide":  # no basis vector may be a multiple of a row
        basis = json.loads(path.read_text())["fit"]["covariance"]["beyond_rows"]["basis"]
        centred_rows = create_wide_matrix(data[:12]) - create_wide_matrix(data[:12]).mean(axis=0)
        assert (
            abs(centred_rows @ basis / np.linalg.norm(centred_rows, axis=1)[:, None]).max() < 0.99
        )


@pytest.mark.parametrize(
    ("terms", "keywords"),
    [
        ("C(k)", {}),
        ("C(k)", {"prior": pg.WeaklyInformative()}),
        ("C(k)", {"cluster": "k"}),
        ("(x | k)", {}),
    ],
)
def test_file_size_is_linear_in_level_count(terms, keywords, path):
    file_sizes = []
    for level_count in (150, 450):
        data = create_frame(2700).assign(k=np.arange(2700) % level_count)
        fit = pg.glm(f"visits ~ x + {terms}", data, family="linear", **keywords)
        fit.save(path)
        file_sizes.append(path.stat().st_size)
        np.testing.assert_allclose(pg.load(path).stderr, fit.stderr, rtol=1e-7)
    assert file_sizes[1] < 3.3 * file_sizes[0]


def test_saved_cluster_scores_do_not_reveal_residuals(path):
    data = create_frame(420)  # one row per firm and year
    (fit := pg.linear("y ~ x + C(firm)", data, cluster=["year", "firm"])).save(path)
    robust_covariance = json.loads(path.read_text())["fit"]["robust_covariance"]
    entries = np.array(robust_covariance["plus"]["values"])
    ratios = np.round(abs(entries[:, None] / fit.residuals().to_numpy()), 9)
    assert np.unique(ratios[ratios > 0], return_counts=True)[1].max() < 20
    np.testing.assert_allclose(pg.load(path).stderr, fit.stderr, rtol=1e-7)


def test_file_omits_string_values_and_column_length_constants(path):
    data = create_frame().assign(
        mail=pd.Categorical([f"person{k}@{'ab'[k % 2]}.org" for k in range(240)])
    )
    curves = {"cost": data.cost.sort_values().to_numpy()}
    curve = curves["cost"]

    terms = "mail.str.endswith('a.org'):x + host(mail)"

    def host(mail):
        return mail.str[-5] == "a"

    fit = pg.linear(f"y ~ {terms} + np.interp(z, curves['cost'], curves['cost'])", data)
    with pytest.warns(UserWarning, match=r"'curves_cost', 'host'.*cannot check"):
        fit.save(path)
    assert "person" not in path.read_text() and repr(float(curve[100])) not in path.read_text()
    assert (
        pg.load(path, {"curves_cost": curve, "host": host}).predict(data).equals(fit.predict(data))
    )
