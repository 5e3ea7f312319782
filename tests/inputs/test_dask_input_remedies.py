"""Errors about Dask inputs name a remedy, and the corrected calls succeed."""

import dask.array as da
from input_remedy_helpers import (
    DATA,
    TABLE_CONSTRUCTORS,
    X,
    Y,
    assert_remedies_recover_slope,
    defer_linear,
    defer_logistic,
    make_case,
    parametrize_cases,
)

import pplglm as pg

DASK_DATA = TABLE_CONSTRUCTORS["dask"](DATA)
DASK_X = da.from_array(X.to_numpy(), chunks=(60, 2))


@parametrize_cases(
    make_case(
        "Call .compute() on the columns",
        defer_linear("y ~ x + (1 | g)", DASK_DATA),
        lambda: pg.linear("y ~ x + (1 | g)", DASK_DATA[["y", "x", "g"]].compute()),
    ),
    make_case(
        "Compute it as a column first, with Dask",
        defer_linear("y ~ x + center(z)", DASK_DATA),
        defer_linear("y ~ x + z", DASK_DATA.assign(z=DASK_DATA.z - DASK_DATA.z.mean())),
    ),
    make_case(
        "Compute them, or make X Dask",
        defer_linear(X, DASK_DATA.y),
        lambda: pg.linear(X, DASK_DATA.y.compute()),
        defer_linear(TABLE_CONSTRUCTORS["dask"](X), DASK_DATA.y),
    ),
    make_case("Give one value for each row", defer_linear(DASK_X, Y[1:]), defer_linear(DASK_X, Y)),
    make_case(
        "a Dask column of the same table or, for weights, offset and cluster, by a column's name",
        defer_linear("y ~ x", DASK_DATA, weights=DATA.trials),
        defer_linear("y ~ x", DASK_DATA, weights=DASK_DATA.trials),
        defer_linear("y ~ x", DASK_DATA, weights="trials", offset="z", cluster="k"),
    ),
    make_case(
        "Call .compute() on the data, or on a sample of it",
        defer_logistic("label ~ x", DASK_DATA, prior=pg.Jeffreys()),
        lambda: pg.logistic("label ~ x", DASK_DATA.compute(), prior=pg.Jeffreys()),
        lambda: pg.logistic("label ~ x", DASK_DATA[DASK_DATA.k > 0].compute(), prior=pg.Jeffreys()),
    ),
)
def test_dask_error_remedies_recover_slope(phrase, failing_call, corrected_calls):
    assert_remedies_recover_slope(phrase, failing_call, corrected_calls)
