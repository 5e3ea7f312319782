"""A score test of an ordinal fit, against slopes that differ between the cutpoints."""

import numpy as np
import pandas as pd
from scipy import special

from pplglm.core.errors import DataError
from pplglm.core.limits import check_factorization_size
from pplglm.core.types import Array
from pplglm.design.blocks import RowBlock
from pplglm.design.centring import Centring
from pplglm.design.predictors import PredictorLayout
from pplglm.design.sources import create_block
from pplglm.inference.inference import Inference
from pplglm.linalg.cholesky import compute_inverse_factor


def compute_proportional_odds_tests(inference: Inference) -> pd.DataFrame:
    """The alternative gives the log of each gap between cutpoints the slopes' columns too."""
    _check_can_test(inference)
    estimate, design = inference.estimate, inference.estimate.get_verified_design()
    likelihood, coef, class_count = estimate.likelihood, estimate.coef, len(design.response.classes)
    slopes = np.delete(np.arange(design.coef_count), estimate.prior.dropped_indices) + 1
    columns = slopes, np.zeros(1, int), *[np.append(0, slopes)] * (class_count - 2)
    layout = PredictorLayout(("",) * class_count, columns)
    check_factorization_size(len(layout.coef_columns), "Use fewer columns or classes.")
    centring = Centring(False, np.zeros(len(layout.coef_columns)), predictors=layout)

    def sum_block(block: RowBlock) -> tuple[Array, Array]:
        """Return the score, and the expected information."""
        eta, scores, information = block.compute_eta(coef), np.zeros(()), np.zeros(())
        for code in range(class_count):
            rows = likelihood.compute_derivatives(eta, np.full(len(eta), float(code)))
            gradients = np.vstack([rows.gradient, rows.auxiliary_gradient.T])
            scores = scores + block.apply_weights(gradients * (block.y == code))
            weighted = block.apply_weights(gradients * np.exp(-rows.loss))
            information = information + weighted[:, None] * gradients
        extended = create_block(block.rows, centring)
        return extended.multiply_transpose(scores.T), extended.compute_gram(information.T)

    score, information = design.reduce(sum_block)
    is_added = (layout.coef_predictors > 1) & (layout.coef_columns > 0)
    tests = {}
    for term, span in (*design.term_slices.items(), ("all terms", slice(0, design.coef_count))):
        is_tested = (
            is_added & (span.start < layout.coef_columns) & (layout.coef_columns <= span.stop)
        )
        mask, df = is_tested | ~is_added, int(is_tested.sum())
        whitened = score[mask] @ compute_inverse_factor(information[np.ix_(mask, mask)]).factor
        statistic = whitened @ whitened if df else np.nan
        tests[term] = statistic, df, special.chdtrc(df, statistic)
    return pd.DataFrame(tests.values(), list(tests), ["statistic", "df", "p"])


def _check_can_test(inference: Inference) -> None:
    estimate, family = inference.estimate, inference.estimate.family
    if family.class_type != "ordinal" or len(estimate.auxiliary) < 2:
        raise DataError(
            'test_proportional_odds() is for family="ordinal", with at least three classes and '
            "constant cutpoints."
        )
    inference.check_testable("test_proportional_odds()")
    estimate.check_not_absorbed("test_proportional_odds()")
    if estimate.prior.smoothing:
        raise DataError("test_proportional_odds() takes no smooths. Write ns(x, df=4) for s(x).")
    if estimate.groups or inference.robust_covariance:
        raise DataError(
            "test_proportional_odds() assumes independent rows and the model's errors. Test a fit "
            "with no random effects, cov=, cluster= or weights other than freq_weights=."
        )
