"""The baseline level and the event do not depend on how labels are encoded or stored."""

import numpy as np
import pandas as pd
import pyarrow as pa
from coef_assertions import assert_same_coef

import pplglm as pg


def test_unicode_normalization_preserves_baseline_and_event(data):
    def fit_with_encoding(e_acute):
        result = np.where(data.y > data.y.median(), f"{e_acute}chec", "gain")
        season = np.resize([f"{e_acute}t{e_acute}", "hiver", "printemps"], len(data))
        return pg.logistic("result ~ season", {"result": result, "season": season})

    assert_same_coef(fit_with_encoding("\u00e9"), fit_with_encoding("e\u0301"))


def test_arrow_dictionary_preserves_category_order(data):
    data["s"] = pd.Categorical.from_codes(data.label, ["lo", "hi"], ordered=True)
    table, expected = pa.table(data[["a", "s"]]), pg.logistic("label ~ a", data)
    assert_same_coef(pg.logistic("s ~ a", table), expected)
    assert_same_coef(pg.logistic("s ~ a", table.to_pandas(types_mapper=pd.ArrowDtype)), expected)
    for y in (table["s"], table["s"].combine_chunks(), table.select(["s"])):
        assert_same_coef(pg.logistic(data.a, y), expected)


def test_default_event_is_case_insensitive(data):
    assert pg.logistic(data.a, data.label.map({0: "no", 1: "Yes"})).event == "Yes"
