"""Results side by side in linked views. Scenes refer to the layouts by number, so those never change."""

from dataclasses import dataclass

import numpy as np
import slicer
from numpy.typing import ArrayLike

from protonverify_slicer.scene import Node, nodes_of
from protonverify_slicer.volumes import LPS_RAS

LAYOUT_IDS = {2: 7402, 4: 7404, 6: 7406}  # by the number of slice views
VIEW_GROUP = 74
WASH_OPACITY = 0.6


@dataclass(frozen=True)
class View:
    label: str
    background: Node
    foreground: Node | None = None
    opacity: float = WASH_OPACITY


def _split(direction: str, parts: list[str], sizes: tuple[int, ...] = ()) -> str:
    items = (
        f'<item splitSize="{size}">{part}</item>'
        for part, size in zip(parts, sizes or [500] * len(parts), strict=True)
    )
    return f'<layout type="{direction}" split="true">{"".join(items)}</layout>'


def _layout(count: int) -> str:
    properties = {"orientation": "Axial", "viewcolor": "#9fb8d0", "viewgroup": VIEW_GROUP}
    slices = [
        f'<view class="vtkMRMLSliceNode" singletontag="ProtonVerify{n}">'
        + "".join(
            f'<property name="{name}" action="default">{value}</property>'
            for name, value in properties.items()
        )
        + "</view>"
        for n in range(count)
    ]
    if count == 2:
        return _split("horizontal", slices)
    grid = _split(
        "vertical", [_split("horizontal", slices[: count // 2]), _split("horizontal", slices[count // 2 :])]
    )
    kinds = ("vtkMRMLPlotViewNode", "vtkMRMLPlotViewNode", "vtkMRMLTableViewNode")
    others = [f'<view class="{kind}" singletontag="ProtonVerify{n}"/>' for n, kind in enumerate(kinds)]
    outer, inner = ("horizontal", "vertical") if count == 4 else ("vertical", "horizontal")
    return _split(outer, [grid, _split(inner, others)], (620, 380))


def _layout_node() -> Node | None:
    manager = slicer.app.layoutManager()
    return manager.layoutLogic().GetLayoutNode() if manager else None


def register_layouts() -> None:
    """At start-up too, because a scene stores only its layout's number."""
    node = _layout_node()
    for count, number in LAYOUT_IDS.items():
        if node and not node.IsLayoutDescription(number):
            node.AddLayoutDescription(number, _layout(count))


def view_node(kind: str, n: int) -> Node:
    return slicer.mrmlScene.GetSingletonNode(f"ProtonVerify{n}", kind)


def wake_legends() -> None:
    """Slicer draws them in a new view only after a batch, and once a layer is chosen as a user would."""
    ours = [
        one for one in nodes_of("vtkMRMLSliceCompositeNode") if one.GetLayoutName().startswith("ProtonVerify")
    ]
    if ours:
        slicer.mrmlScene.StartState(slicer.mrmlScene.BatchProcessState)
        slicer.mrmlScene.EndState(slicer.mrmlScene.BatchProcessState)
    for layers in ours:
        layers.SetInteractionFlags(layers.ForegroundVolumeFlag)
        layers.Modified()
        layers.SetInteractionFlags(0)


def show_views(
    views: list[View],
    centre_mm: ArrayLike,
    width_mm: float,
    orientations: tuple[str, ...] = (),
    charts: tuple[Node, ...] = (),
    table: Node | None = None,
) -> None:
    """Axial unless `orientations` says otherwise. Without a main window there is nothing to lay out."""
    if not (layout := _layout_node()):
        return
    register_layouts()
    layout.SetViewArrangement(LAYOUT_IDS[len(views)])
    slicer.app.processEvents()  # the views get their sizes
    for n, view in enumerate(views):
        node = view_node("vtkMRMLSliceNode", n)
        layers = slicer.app.applicationLogic().GetSliceLogic(node).GetSliceCompositeNode()
        layers.SetLinkedControl(False)
        layers.SetBackgroundVolumeID(view.background.GetID())
        layers.SetForegroundVolumeID(view.foreground and view.foreground.GetID())
        layers.SetLabelVolumeID(None)
        layers.SetForegroundOpacity(view.opacity)
        node.SetLayoutLabel(view.label)
        node.SetOrientation(orientations[n] if orientations else "Axial")
        columns, rows, _ = node.GetDimensions()
        pixel_mm = max(width_mm / columns, 0.8 * width_mm / rows)
        node.SetFieldOfView(pixel_mm * columns, pixel_mm * rows, node.GetFieldOfView()[2])
        node.SetSliceOrigin(0, 0, 0)
        node.JumpSliceByCentering(*np.multiply(centre_mm, LPS_RAS))
        layers.SetHotLinkedControl(True)
        layers.SetLinkedControl(True)
    wake_legends()
    if len(views) > 2:
        for n in range(2):
            view_node("vtkMRMLPlotViewNode", n).SetPlotChartNodeID(
                charts[n].GetID() if n < len(charts) else None
            )
        view_node("vtkMRMLTableViewNode", 2).SetTableNodeID(table and table.GetID())


def play_in_toolbar(browser: Node | None) -> None:
    if browser and _layout_node():
        slicer.modules.sequences.showSequenceBrowser(browser)
