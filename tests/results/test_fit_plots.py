"""The data that ``pg.plots`` draws, and its argument checks."""

import matplotlib.pyplot as plt
import numpy as np
import pytest

import pplglm as pg


def test_plots_draw_fit_values_on_supplied_axes(data):
    linear = pg.linear("y ~ a + g", data)
    logistic = pg.logistic("label ~ a + b", data)
    axes = plt.subplots(1, 5)[1]
    assert pg.plots.coefficients(linear, axes[0]) is axes[0]
    np.testing.assert_allclose(axes[0].lines[0].get_xdata().astype(float), linear.coef[1:])
    np.testing.assert_allclose(
        pg.plots.losses(logistic, axes[1]).lines[0].get_ydata(), logistic.convergence.losses
    )
    points = pg.plots.residuals(linear, axes[2]).collections[0].get_offsets()
    np.testing.assert_allclose(np.sort(points[:, 1]), np.sort(linear.residuals()))
    assert pg.plots.calibration(logistic, axes[3]).lines[-1].get_ydata().mean() == pytest.approx(
        data.label.mean()
    )
    path = pg.ridge_path("y ~ a", data)
    np.testing.assert_allclose(path.plot(axes[4]).lines[0].get_ydata(), path.coef["a"])
    plt.close("all")


def test_prediction_and_qq_plots_match_fit_values(data):
    fit = pg.linear("y ~ b * h + g", data)
    line = pg.plots.predictions(fit, "b", by="h").lines[1]
    expected = fit.predict(data[data.h == "q"].assign(b=data.b.max())).mean()
    assert line.get_ydata()[-1] == pytest.approx(expected)
    tick_labels = pg.plots.predictions(fit, "g").get_xticklabels()
    assert [label.get_text() for label in tick_labels] == ["north", "south", "west"]
    points = pg.plots.qq(fit).collections[0].get_offsets()
    np.testing.assert_allclose(points[:, 1], np.sort(fit.influence().studentized))
    plt.close("all")


@pytest.mark.parametrize("plot_name", pg.plots.__all__)
def test_wrong_plot_argument_type_raises_data_error(data, plot_name):
    fit = pg.linear("y ~ a", data)
    path = pg.ridge_path("y ~ a", data)
    for invalid_argument in (fit if plot_name == "path" else path, fit.summary(), None):
        with pytest.raises(pg.DataError, match="This plot takes"):
            getattr(pg.plots, plot_name)(invalid_argument, *["a"] * (plot_name == "predictions"))
    with pytest.raises(pg.DataError, match="Axes"):
        pg.plots.losses(fit, fit)


def test_prediction_grid_ignores_missing_values_that_the_formula_keeps(data):
    data = data.assign(a=data.a.mask(data.index < 5))
    axes = pg.plots.predictions(pg.linear("y ~ np.nan_to_num(a)", data), "a")
    grid = axes.lines[0].get_xdata()
    assert (grid[0], grid[-1]) == pytest.approx((data.a.min(), data.a.max()))
