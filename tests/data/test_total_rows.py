"""A row of totals raises ``DataError``, and a row that only resembles one is kept."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import pplglm as pg

ROWS = pd.DataFrame({"name": [*"abcdefgh"], "x": np.arange(8), "y": [1, 3, 2, 7, 9, 8, 15, 21]})


def append_row(label, x=28, y=66, rows=ROWS):
    return pd.concat([rows, pd.DataFrame({"name": [label], "x": x, "y": y})], ignore_index=True)


ROWS_WITH_TOTAL = append_row("Total")
TABLES = {
    "column": ROWS_WITH_TOTAL,
    "index": ROWS_WITH_TOTAL.set_index("name"),
    "polars": pl.from_pandas(ROWS_WITH_TOTAL),
    "arrow": pa.Table.from_pandas(ROWS_WITH_TOTAL),
    "dask": dd.from_pandas(ROWS_WITH_TOTAL, 2),
    "first": ROWS_WITH_TOTAL[::-1],
    "sorted": ROWS_WITH_TOTAL.iloc[[0, 1, 2, 8, 3, 4, 5, 6, 7]],
    "unlabelled": ROWS_WITH_TOTAL[["x", "y"]],
    "other label": append_row("World"),
    "spelling": append_row(" GRAND TOTAL: "),
    "filtered": ROWS_WITH_TOTAL[2:],
    "mean": append_row("Average", 3.5, 8.25),
    "both": append_row("Mean", 3.5, 8.25, ROWS_WITH_TOTAL),
    "subtotal": append_row("Total south", 22, 53),
    "rounded mean": append_row("Mean", 4, 8),
    "margins": ROWS.pivot_table(index="name", values=["x", "y"], margins=True),
    "blank last": pd.concat([ROWS_WITH_TOTAL, pd.DataFrame({"y": [np.nan]})]),
}


@pytest.mark.parametrize("table_name", TABLES)
@pytest.mark.parametrize("response", ["y", "np.log(y)"])
def test_total_row_raises_data_error(table_name, response):
    with pytest.raises(pg.DataError, match=r"at position \d.* the total"):
        pg.linear(f"{response} ~ x", TABLES[table_name])


def test_total_row_in_arrays_raises_data_error():
    with pytest.raises(pg.DataError, match="position 8"):
        pg.glm(ROWS_WITH_TOTAL.x.to_numpy(), ROWS_WITH_TOTAL.y.to_numpy(), family="poisson")


def test_filtering_or_relabelling_total_row_allows_fit():
    with pytest.raises(pg.DataError, match=r"'Total'.*position 8.*Filter out.*change their"):
        pg.linear("y ~ x", ROWS_WITH_TOTAL)
    fit = pg.linear("y ~ x", ROWS_WITH_TOTAL[ROWS_WITH_TOTAL.name != "Total"])
    assert (fit.coef.x, fit.stderr.x) == pytest.approx((2.619, 0.405), abs=1e-3)
    relabelled = append_row("i").iloc[[0, 8, *range(1, 8)]]
    assert pg.linear("y ~ x", relabelled).coef.x == pytest.approx(2.376, abs=1e-3)


@pytest.mark.parametrize(
    "table",
    [append_row("Total", 8, 25), append_row("average", 6, 8), append_row("i", 8, 66), ROWS[:3]],
)
def test_ordinary_rows_are_kept(table):
    assert pg.linear("y ~ x", table).nobs == len(table)


def test_small_counts_are_not_detected_as_totals():
    rng = np.random.default_rng(0)
    for _ in range(300):
        y, x = rng.poisson(1.5, (2, 7))
        assert pg.linear("y ~ x", {"y": y, "x": x}, prior=pg.Ridge(1), sigma=1).nobs == 7


@pytest.mark.parametrize("seed", range(3))
def test_subtotals_are_detected_in_any_row_order(seed):
    years = [append_row("Total", 28 + 8 * i, 66, ROWS.assign(x=ROWS.x + i)) for i in range(3)]
    with pytest.raises(pg.DataError, match=r"3 row\(s\) labelled 'Total'"):
        pg.linear("y ~ x", pd.concat(years).sample(frac=1, random_state=seed))


def test_zero_weight_or_dropped_total_row_is_ignored():
    weighted = ROWS_WITH_TOTAL.assign(w=ROWS_WITH_TOTAL.name != "Total").astype({"w": float})
    assert pg.linear("y ~ x", weighted, weights="w").nobs == 8
    assert pg.linear("y ~ x", append_row("Total", np.nan), missing="drop").nobs == 8


def test_geometric_series_and_labels_containing_total_are_kept():
    size = 2.0 ** np.arange(12)
    assert pg.linear("t ~ n", {"n": size, "t": 3 * size + 0.1 * (-1) ** np.arange(12)}).nobs == 12
    assert pg.linear("y ~ x", append_row("total knee", 8, 300)).nobs == 9
