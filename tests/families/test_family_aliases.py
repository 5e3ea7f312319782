"""The aliases that family= accepts select the built-in families."""

import pytest
from helpers import assert_same_fit

import pplglm as pg


@pytest.mark.parametrize(
    ("alias", "name"), [("binomial", "logistic"), ("gaussian", "linear"), ("normal", "linear")]
)
def test_family_alias_matches_canonical_name(data, alias, name):
    fit, expected = (pg.glm("label ~ a", data, family=family) for family in (alias, name))
    assert_same_fit(fit, expected)
    assert str(fit) == str(expected)
