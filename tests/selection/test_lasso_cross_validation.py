"""Cross-validation of ``lam`` in ``pg.lasso_path`` and ``pg.Lasso("cv")``."""

import pickle
from functools import partial

import numpy as np
import pytest
from helpers import load_dataset, simulate_frame
from simulated_designs import simulate_correlated_arrays

import pplglm as pg
from pplglm.families import FAMILIES
from pplglm.inputs.build import build_design
from pplglm.selection.folds import create_folds


def test_cv_loss_matches_explicit_refits():
    data = simulate_frame(90).assign(firm=np.arange(90) % 10)
    keywords = {"family": "logistic", "weights": "n"}
    path = pg.lasso_path("label ~ a + b + c", data, cluster="firm", lams=[0.05, 0.5], **keywords)
    for lam, row in path.table.set_index("lam").iterrows():
        losses = []
        fold_weights = data.groupby("firm").n.sum()
        for _, held_out in data.groupby("firm"):
            fit = pg.glm(
                "label ~ a + b + c", data.drop(held_out.index), prior=pg.Lasso(lam), **keywords
            )
            losses.append(fit.score(held_out).log_loss)
        mean_loss = np.average(losses, weights=fold_weights)
        assert row.cv == pytest.approx(mean_loss, rel=1e-5)
        assert row.cv_stderr**2 == pytest.approx(
            np.average((losses - mean_loss) ** 2, weights=fold_weights) / 9, rel=1e-4
        )


def test_folds_balance_events_and_frequency_weights():
    y = 1.0 * (np.arange(200) < 20)
    counts = np.arange(200) % 3 + 1.0
    build = partial(build_design, np.arange(200.0), y, {}, family=FAMILIES["logistic"])
    assert [fold @ y for fold in create_folds(build(), 0)] == [2] * 10
    fold_counts = np.array(create_folds(build(freq_weights=counts), 1))
    assert (
        fold_counts.sum(axis=0).tolist() == counts.tolist() and np.ptp(fold_counts.sum(axis=1)) <= 1
    )


def test_cv_selects_lam_with_minimum_loss():
    data = load_dataset("diabetes")
    path = pg.lasso_path("target ~ .", data, standardize=True, seed=3)
    fit = pg.linear("target ~ .", data, prior=pg.Lasso("cv", standardize=True, seed=3))
    best_row = path.table.loc[path.table.cv.idxmin()]
    assert (fit.lam, fit.prior_sd) == pytest.approx((best_row.lam, best_row.prior_sd))
    assert best_row.nonzero == np.count_nonzero(fit.coef[1:]) and "cross-validation" in str(fit)
    assert pickle.loads(pickle.dumps(path)).table.equals(path.table)
    assert "minimum cross-validated loss" in [
        text.get_text() for text in path.plot().get_legend().texts
    ]


def test_cv_skips_lams_without_finite_mode():
    X, y = simulate_correlated_arrays(100, 50, rescale=False)
    counts = np.random.default_rng(0).negative_binomial(2, 2 / (2 + np.exp(1 + y / 3)))
    assert (
        pg.glm(X, counts, family="negative_binomial", prior=pg.Lasso("cv")).mode["concentration"]
        < 20
    )


def test_cv_supports_unpenalised_level_with_one_row(data):
    data.loc[0, "g"] = "rare"
    assert pg.linear("y ~ a + b + g", data, prior=pg.Lasso("cv", exclude="g")).coef["g[T.rare]"]


def test_data_modified_before_lazy_cv_raises_data_error():
    X, y = simulate_correlated_arrays(30_000, 10)
    path = pg.lasso_path(X, y, lams=[0.01])
    X *= 2
    with pytest.raises(pg.DataError, match="changed in place"):
        print(path)
