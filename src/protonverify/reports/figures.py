"""Slices through volumes, side by side, as a radiologist would view them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, ListedColormap, Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from protonverify.core.grid import Array, Grid
from protonverify.core.sampling import box_mask, resample, resample_averaging
from protonverify.core.structures import SKIN_HU
from protonverify.core.volume import Dose, Volume

PIXEL_MM = 1.0
PANEL_INCHES = 3.3
# The directions to the right of and down the picture.
PLANES = {
    "axial": ((1, 0, 0), (0, 1, 0)),
    "coronal": ((1, 0, 0), (0, 0, -1)),
    "sagittal": ((0, 1, 0), (0, 0, -1)),
}
CT_WINDOW: dict[str, Any] = {"cmap": "gray", "vmin": -1000, "vmax": 600}
BEHIND_DOSE_WINDOW: dict[str, Any] = {"cmap": "gray", "vmin": -900, "vmax": 900}
# Blue passes and red fails, with a step at 1.
GAMMA_COLOURS = ListedColormap(["#2166ac", "#4393c3", "#92c5de", "#d1e5f0", "#f4754b", "#b2182b"])


@dataclass(frozen=True, eq=False)
class Panel:
    title: str
    volume: Volume
    style: Literal["ct", "ct difference", "dose", "dose difference", "gamma"]
    minus: Volume | None = None
    behind: Volume | None = None
    outline: Volume | None = None
    full_dose: float = 1.0


def dose_panels(doses: dict[str, Dose], gamma: Volume, gamma_title: str, ct: Volume) -> list[Panel]:
    """Each dose, then the last minus the first, and the gamma map."""
    reference, *_, evaluated = doses.values()
    full = float(reference.values.max())
    return [
        *(Panel(title, dose, "dose", behind=ct, full_dose=full) for title, dose in doses.items()),
        Panel("Difference", evaluated, "dose difference", minus=reference, full_dose=full),
        Panel(gamma_title, gamma, "gamma", behind=ct),
    ]


def save_figure(
    path: Path,
    title: str,
    groups: list[list[Panel]],
    through_mm: ArrayLike,
    planes: tuple[str, ...] = tuple(PLANES),
    region_mm: Array | None = None,
) -> None:
    """Each group has a row for each plane. The view covers the points `region_mm`, or else the patient."""
    if region_mm is None:
        ct = groups[0][0].behind or groups[0][0].volume
        coarse = resample_averaging(ct, ct.grid.with_spacing(6), None)
        region_mm = coarse.grid.points_mm(coarse.values > SKIN_HU)
    grids = [_plane(name, region_mm, np.asarray(through_mm)) for name in planes]
    heights = [grid.shape[1] / grid.shape[2] for grid in grids]
    size = PANEL_INCHES * max(map(len, groups)), len(groups) * (PANEL_INCHES * sum(heights) + 0.9) + 0.6
    figure = Figure(size, layout="constrained")
    figure.suptitle(title, fontsize="x-large")
    figure.supxlabel("ProtonVerify: for research only", fontsize="small", color="0.4")
    for part, panels in zip(figure.subfigures(len(groups), squeeze=False)[:, 0], groups, strict=True):
        _draw_group(part, panels, dict(zip(planes, grids, strict=True)), heights)
    figure.savefig(path, dpi=110)


def _plane(name: str, region_mm: Array, through_mm: Array) -> Grid:
    axes = np.array([*PLANES[name], np.cross(*PLANES[name])])
    local = region_mm @ axes.T
    centre = (local.min(axis=0) + local.max(axis=0)) / 2
    centre[2] = through_mm @ axes[2]
    columns, rows, _ = (np.ptp(local, axis=0) + 12) // PIXEL_MM
    return Grid.centred((1, rows, columns), PIXEL_MM, centre @ axes, axes)


def _draw_group(part: SubFigure, panels: list[Panel], grids: dict[str, Grid], heights: list[float]) -> None:
    table = part.subplots(len(grids), len(panels), squeeze=False, height_ratios=heights)
    for row, name in zip(table, grids, strict=True):
        row[0].set_ylabel(name.capitalize())
    for column, panel in zip(table.T, panels, strict=True):
        column[0].set_title(panel.title, fontsize="medium", parse_math=False)
        drawn = [_draw(axes, panel, grid) for axes, grid in zip(column, grids.values(), strict=True)]
        image, unit = drawn[-1]
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10])
        part.colorbar(
            image, ax=column, location="bottom", label=unit, shrink=0.8, pad=0.02, aspect=25, ticks=ticks
        )


def _draw(axes: Axes, panel: Panel, grid: Grid) -> tuple[Any, str]:
    def cut(volume: Volume) -> Array:
        """NaN where nothing is known."""
        known = box_mask(getattr(volume, "measured", None) or volume.grid, grid)
        unscored = volume.with_values(np.isnan(volume.values))
        known &= resample(unscored, grid, None).values == 0
        filled = volume.with_values(np.nan_to_num(volume.values))
        return np.where(known, resample(filled, grid, None).values, np.nan)[0]

    axes.set(xticks=[], yticks=[], facecolor="0.75")
    if panel.behind:
        axes.imshow(cut(panel.behind), **BEHIND_DOSE_WINDOW)
    values = cut(panel.volume) - (cut(panel.minus) if panel.minus else 0)
    known = ~np.isnan(values)
    if panel.outline:
        _outline(axes, cut(panel.outline) >= 0.5)
    elif getattr(panel.volume, "measured", None):
        _outline(axes, known)
    match panel.style:
        case "ct":
            return axes.imshow(values, **CT_WINDOW), "HU"
        case "ct difference":
            return axes.imshow(values, "RdBu_r", CenteredNorm(halfrange=200)), "HU"
        case "dose":
            assert isinstance(panel.volume, Dose)
            wash = np.where(values > 0.05 * panel.full_dose, values, np.nan)
            return axes.imshow(
                wash, "turbo", Normalize(0, panel.full_dose), alpha=0.75
            ), panel.volume.kind.unit
        case "dose difference":
            percent = 100 * values / panel.full_dose
            return axes.imshow(percent, "RdBu_r", CenteredNorm(halfrange=20)), "% of the maximum"
        case "gamma":
            return axes.imshow(values, GAMMA_COLOURS, Normalize(0, 1.5)), "gamma"


def _outline(axes: Axes, inside: Array) -> None:
    if inside.any() and not inside.all():
        axes.contour(inside, [0.5], colors="gold", linewidths=0.8, linestyles="dashed")
