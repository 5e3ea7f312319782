"""The slices of a point."""

import numpy as np

from pplglm.core.layout import ParameterLayout


def test_slices_cover_the_point_in_order():
    layout = ParameterLayout.from_counts(5, auxiliary_count=1, hyperparameter_count=4)
    point = np.arange(layout.size)
    parts = [point[span] for span in (layout.all_coef, layout.hyperparameters, layout.auxiliary)]
    assert [part.tolist() for part in parts] == [[0, 1, 2, 3, 4], [5, 6, 7, 8], [9]]
    assert (layout.coef_count, layout.auxiliary_count) == (5, 1)


def test_split_point_inverts_join_point_for_each_row():
    layout = ParameterLayout.from_counts(2, auxiliary_count=1, hyperparameter_count=1)
    point = layout.join_point(np.array([1.0, 2.0]), np.array([4.0]), [3.0])
    coef, auxiliary = layout.split_point(np.array([point, 10 * point]))
    assert coef.tolist() == [[1, 2], [10, 20]]
    assert auxiliary.tolist() == [[4], [40]]
