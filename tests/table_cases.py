"""Column names and table conversions that the tests of input tables share."""

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pyarrow as pa

PREDICTORS = ["a", "b", "c"]


def to_arrow_dictionary(data):
    return pa.table({"a": data.a, "y": data.y, "s": pa.array(data.s.tolist()).dictionary_encode()})


TEXT_CONVERTERS = [
    lambda d: d,
    lambda d: dd.from_pandas(d.sort_values("s", ignore_index=True), 3),
    lambda d: pl.from_pandas(d).with_columns(pl.col("s").cast(pl.Categorical)),
    to_arrow_dictionary,
    lambda d: to_arrow_dictionary(d.sort_values("s", ascending=False)),
    lambda d: to_arrow_dictionary(d).to_pandas(types_mapper=pd.ArrowDtype),
]
