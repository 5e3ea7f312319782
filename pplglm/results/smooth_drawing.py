"""Draw the smooths of one term, with the rows that they were fitted to."""

from typing import TYPE_CHECKING

import numpy as np

from pplglm.core.types import Array
from pplglm.design.smooths import Smooth
from pplglm.inference.inference import Inference
from pplglm.results.mathtext import escape_mathtext
from pplglm.results.smooths import evaluate_smooth, read_smooth_rows

if TYPE_CHECKING:  # slow to import
    from matplotlib.axes import Axes

_CURVE_POINT_COUNT, _SURFACE_POINT_COUNT = 200, 60
_MAX_MARKED_ROWS = 1000
_MAX_LEGEND_SIZE = 12

_MAX_DISTANCE = 0.1
"""A surface is blank further than this fraction of the ranges from every row."""


def draw_curves(
    ax: "Axes", inference: Inference, smooths: list[Smooth], level: float, label: str
) -> None:
    all_points = _collect_points(inference, smooths)
    for smooth, points in zip(smooths, all_points):
        x = np.linspace(points.min(), points.max(), _CURVE_POINT_COUNT)
        values, margins = evaluate_smooth(inference, smooth, x[:, None], level)
        name = escape_mathtext(f"{smooth.by} = {smooth.name.removeprefix(smooth.term)[1:-1]}")
        color = ax.plot(x, values, label=name)[0].get_color()
        ax.fill_between(x, values - margins, values + margins, color=color, alpha=0.2, linewidth=0)
        if inference.estimate.design.rows is not None:
            rug = points[:: len(points) // _MAX_MARKED_ROWS + 1, 0]
            ax.vlines(
                rug, 0, 0.025, color, alpha=0.5, linewidth=0.6, transform=ax.get_xaxis_transform()
            )
    if 1 < len(smooths) <= _MAX_LEGEND_SIZE:
        ax.legend(frameon=False)
    ax.set(xlabel=escape_mathtext(smooths[0].margins[0]), ylabel=escape_mathtext(label))


def draw_surface(
    ax: "Axes", inference: Inference, smooths: list[Smooth], level: float, label: str
) -> None:
    from scipy.spatial import KDTree  # slow to import

    (smooth,), (points,) = smooths, _collect_points(inference, smooths)
    x, z = np.meshgrid(*np.linspace(points.min(axis=0), points.max(axis=0), _SURFACE_POINT_COUNT).T)
    grid, ranges = np.column_stack([x.ravel(), z.ravel()]), np.ptp(points, axis=0).clip(1e-300)
    values = evaluate_smooth(inference, smooth, grid, level)[0]
    if inference.estimate.design.rows is not None:
        values[KDTree(points / ranges).query(grid / ranges)[0] > _MAX_DISTANCE] = np.nan
        marked = points[:: len(points) // _MAX_MARKED_ROWS + 1]
        ax.scatter(
            marked[:, 0], marked[:, 1], s=2, color="black", alpha=0.4, linewidths=0, zorder=2
        )
    limit = np.nanmax(abs(values))
    contours = ax.contourf(
        x, z, values.reshape(x.shape), 12, cmap="RdBu_r", vmin=-limit, vmax=limit
    )
    ax.figure.colorbar(contours, ax=ax, label=escape_mathtext(label))
    ax.set(xlabel=escape_mathtext(smooth.margins[0]), ylabel=escape_mathtext(smooth.margins[1]))


def _collect_points(inference: Inference, smooths: list[Smooth]) -> list[Array]:
    """Return each smooth's rows. If it has none, as in a saved fit, return its outer knots."""
    corners = np.column_stack([margin.knots[[0, -1]] for margin in smooths[0].basis.margins])
    rows = [points for _, points, _ in read_smooth_rows(inference.estimate.design, smooths)]
    return [points if len(points) else corners for points in rows] or [corners] * len(smooths)
