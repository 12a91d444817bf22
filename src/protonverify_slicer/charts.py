"""Tables, and the DVH and profile plots of a saved comparison."""

from pathlib import Path
from typing import Any

import slicer
import vtk

from protonverify.core.grid import Array
from protonverify.io.tables import read_columns
from protonverify_slicer.scene import Node, add_node
from protonverify_slicer.segmentations import segment_ids

PLOTTED_STRUCTURES = 4  # more would hide the curves behind their legend; the table holds all
_DIRECTION_COLOURS = {
    "left": (0.85, 0.2, 0.15),
    "posterior": (0.1, 0.6, 0.25),
    "superior": (0.15, 0.35, 0.85),
}
_GREY = (0.4, 0.4, 0.4)


def dvh_title(key: str) -> str:
    """Such as "D98, Gy" for d98_gy; empty for what is no point of a DVH."""
    point, _, unit = key.partition("_")
    if point in ("volume", "outside"):
        return ""
    return (point if point == "mean" else point.capitalize()) + {"": "", "gy": ", Gy", "percent": ", %"}[unit]


def add_table(name: str, header: list[str], rows: list[list[Any]]) -> Node:
    """For reading: numbers are rounded, and None is blank."""
    node = add_node("vtkMRMLTableNode", name)
    for title, cells in zip(header, zip(*rows, strict=True), strict=True):
        column = vtk.vtkStringArray()
        column.SetName(title)
        for cell in cells:
            column.InsertNextValue(
                f"{cell:.{1 if abs(cell) >= 10 else 3}f}" if isinstance(cell, float) else cell or ""
            )
        node.AddColumn(column)
    node.SetUseColumnTitleAsColumnHeader(True)
    node.SetLocked(True)
    return node


def _add_chart(
    title: str, axis_titles: tuple[str, str], columns: dict[str, Array], colours: dict[str, Any]
) -> Node:
    """The first column is x. Each name in `colours` gets a solid curve, and a dashed one for reference."""
    table = add_node("vtkMRMLTableNode", f"{title} values")
    slicer.util.updateTableFromArray(table, list(columns.values()), list(columns))
    chart = add_node("vtkMRMLPlotChartNode", title)
    chart.SetTitle(title)
    chart.SetXAxisTitle(axis_titles[0])
    chart.SetYAxisTitle(axis_titles[1])
    for size_setter in (chart.SetAxisTitleFontSize, chart.SetAxisLabelFontSize, chart.SetLegendFontSize):
        size_setter(11)
    chart.SetTitleFontSize(13)
    for name, colour in colours.items():
        for role, label in (("evaluated", name), ("reference", f"{name}, ref.")):
            series = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLPlotSeriesNode", label)
            series.SetAndObserveTableNodeID(table.GetID())
            series.SetXColumnName(next(iter(columns)))
            series.SetYColumnName(f"{role}: {name}")
            series.SetPlotType(series.PlotTypeScatter)
            series.SetMarkerStyle(series.MarkerStyleNone)
            series.SetLineStyle(series.LineStyleDash if role == "reference" else series.LineStyleSolid)
            series.SetColor(*colour)
            chart.AddAndObservePlotSeriesNodeID(series.GetID())
    return chart


def add_charts(folder: Path, unit: str, structures: Node | None, suffix: str = "") -> list[Node]:
    """The profiles, and the DVH of the structures with the highest mean dose."""
    dose_axis, histograms = f"Dose, {unit}", read_columns(folder / "dvh.csv")
    profiles = read_columns(folder / "profiles.csv")
    charts = [_add_chart(f"Profiles{suffix}", ("Offset, mm", dose_axis), profiles, _DIRECTION_COLOURS)]
    names = [title.removeprefix("reference: ") for title in histograms if title.startswith("reference: ")]
    names.sort(key=lambda name: -histograms[f"reference: {name}"].sum())
    ids = segment_ids(structures)
    colours = {
        name: structures.GetSegmentation().GetSegment(ids[name]).GetColor()
        if structures and name in ids
        else _GREY
        for name in names[:PLOTTED_STRUCTURES]
    }
    if colours:
        dvh = _add_chart(f"DVH{suffix}", (dose_axis, "Volume, %"), histograms, colours)
        dvh.SetXAxisRangeAuto(False)
        dvh.SetXAxisRange(0, 1.6 * histograms["dose"][-1])  # leaves room for the legend
        charts.insert(0, dvh)
    return charts
