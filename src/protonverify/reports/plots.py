"""Curves, flat maps and box plots, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from protonverify.core.volume import Volume

WIDTH_INCHES = 12
STYLES: dict[str, dict[str, Any]] = {
    "line": {},
    "dashed": {"linestyle": "dashed"},
    "dots": {"linestyle": "none", "marker": ".", "markersize": 3},
    "marked": {"marker": "o"},
}


@dataclass(frozen=True, eq=False)
class Curve:
    label: str  # may be empty
    x: ArrayLike
    y: ArrayLike
    colour: int = 0
    style: str = "line"
    band: tuple[ArrayLike, ArrayLike] | None = None


@dataclass(frozen=True, eq=False)
class Plot:
    title: str
    axis_titles: tuple[str, str]
    curves: Sequence[Curve]

    def draw(self, axes: Axes) -> None:
        labelled = {}
        for curve in self.curves:
            colour = f"C{curve.colour}"
            (line,) = axes.plot(curve.x, curve.y, color=colour, **STYLES[curve.style])
            if curve.label:
                labelled[line] = curve.label
            if curve.band:
                axes.fill_between(curve.x, *curve.band, color=colour, alpha=0.25, linewidth=0)
        if labelled:
            axes.legend(list(labelled), list(labelled.values()), fontsize="small")
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.set(title=self.title, xlabel=self.axis_titles[0], ylabel=self.axis_titles[1])
        axes.grid(color="0.9")


@dataclass(frozen=True, eq=False)
class FrontView:
    """An upright volume that is one voxel deep. Limits around zero make it a map of differences."""

    title: str
    volume: Volume
    unit: str
    limits: tuple[float, float]

    def draw(self, axes: Axes) -> None:
        (low, high), corners_mm = self.limits, self.volume.grid.corners_mm
        image = axes.imshow(
            self.volume.values[:, 0],
            "RdBu_r" if low < 0 else "viridis",
            vmin=low,
            vmax=high,
            origin="lower",
            extent=tuple(np.ravel([corners_mm[[0, -1], 0], corners_mm[[0, -1], 2]])),
        )
        axes.set(title=self.title, xticks=[], yticks=[], facecolor="0.75")
        axes.figure.colorbar(image, ax=axes, location="bottom", label=self.unit, shrink=0.8, pad=0.03)


@dataclass(frozen=True, eq=False)
class BoxPlot:
    title: str
    axis_title: str
    groups: dict[str, list[float]]

    def draw(self, axes: Axes) -> None:
        axes.boxplot(list(self.groups.values()), tick_labels=list(self.groups), medianprops={"color": "C0"})
        axes.set(title=self.title, xlabel=self.axis_title)
        axes.grid(axis="y", color="0.9")


def save_plots(
    path: Path, plots: Sequence[Plot | FrontView | BoxPlot], columns: int, row_inches: float = 3.6
) -> None:
    rows = -(-len(plots) // columns)
    with rc_context({"text.parse_math": False, "axes.titlesize": "medium"}):  # names may hold dollar signs
        figure = Figure((WIDTH_INCHES, rows * row_inches), layout="constrained")
        for n, plot in enumerate(plots, 1):
            plot.draw(figure.add_subplot(rows, columns, n))
        figure.savefig(path, dpi=110)
