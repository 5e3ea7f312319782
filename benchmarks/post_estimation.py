"""Post-estimation, against statsmodels or marginaleffects. Arguments select queries by name.

Neither side's fit is timed. Each call gets a copy of its fit with an empty cache.
"""

import copy
import sys
from dataclasses import replace

import marginaleffects
import numpy as np
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn import metrics
from statsmodels.iolib.summary2 import summary_col
from statsmodels.stats.outliers_influence import variance_inflation_factor

import pplglm as pg
from benchmarks.common import measure_median_seconds, print_table, simulate_factor_table

FORMULA, AT = "label ~ x0 + x1 + x2 + x3 + g", {"x0": [0.0, 1.0]}


def compute_influence(fit):
    influence = fit.get_influence()
    return influence.hat_matrix_diag, influence.resid_studentized, influence.cooks_distance


def compute_scores(fit, data):
    p = fit.predict(data)
    score_functions = metrics.log_loss, metrics.roc_auc_score, metrics.brier_score_loss
    return [f(data.label, p) for f in score_functions]


def compute_vif(fit):
    return [variance_inflation_factor(fit.model.exog, j) for j in range(-4, 0)]


QUERIES = {
    "contrast": (lambda f, d: f.contrast("x0 - x1"), lambda f, d: f.t_test("x0 - x1").conf_int()),
    "test": (lambda f, d: f.test("x0 = x1, x2 = 0"), lambda f, d: f.wald_test("x0 = x1, x2 = 0")),
    "anova": (lambda f, d: pg.anova(f), lambda f, d: f.wald_test_terms()),
    "average_predictions": (
        lambda f, d: f.average_predictions(at=AT),
        lambda f, d: marginaleffects.avg_predictions(f, variables=AT),
    ),
    "marginal_effects by group": (
        lambda f, d: f.marginal_effects(variables="x0", by="g"),
        lambda f, d: marginaleffects.avg_slopes(f, variables="x0", by="g"),
    ),
    "table": (
        lambda f, d: pg.table([f]),
        lambda f, d: summary_col([f], info_dict={"aic": format_statistics}),
    ),
    "influence": (lambda f, d: f.influence(), lambda f, d: compute_influence(f)),
    "vif": (lambda f, d: f.vif(), lambda f, d: compute_vif(f)),
    "score": (lambda f, d: f.score(d), compute_scores),
    "statistics": (
        lambda f, d: f.statistics,
        lambda f, d: (f.aic, f.deviance, f.null_deviance, f.pseudo_rsquared("mcf"), f.pearson_chi2),
    ),
}


def format_statistics(fit):
    return f"{fit.aic:.0f} {fit.pseudo_rsquared('mcf'):.3g}"


def copy_without_cache(fit):
    results = copy.copy(fit._results)
    results._cache = {}
    return type(fit)(results)


def compare_queries(row_count, names):
    data = simulate_factor_table(row_count)[0][["label", "x0", "x1", "x2", "x3", "g"]]
    data["g"] = np.array(list("abcde"))[data.g.cat.codes % 5]
    data = data.astype({"g": "category"})
    pplglm_fit = pg.logistic(FORMULA, data)
    peer_fit = smf.glm(FORMULA, data, family=sm.families.Binomial()).fit()
    for name in names:
        pplglm_query, peer_query = QUERIES[name]
        calls = (
            lambda f=pplglm_query: f(replace(pplglm_fit), data),
            lambda f=peer_query: f(copy_without_cache(peer_fit), data),
        )
        pplglm_ms, peer_ms = (
            1e3 * measure_median_seconds(call, min_total_seconds=0.3)[0] for call in calls
        )
        yield {
            "question": name,
            "pplglm": pplglm_ms,
            "peer": peer_ms,
            "speed-up": peer_ms / pplglm_ms,
        }


if __name__ == "__main__":
    selected_names = [name for name in QUERIES if all(word in name for word in sys.argv[1:])]
    for row_count in (1000, 10**6):
        rows = list(compare_queries(row_count, selected_names))
        print_table(f"After a logistic fit of {row_count:,} rows (ms)", rows)
