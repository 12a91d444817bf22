"""How volumes look: windows, colours and legends."""

import numpy as np
import slicer

from protonverify_slicer.scene import Node, add_node, nodes_of
from protonverify_slicer.volumes import dose_unit, highest

WASH_FROM_SHARE = 0.05
DIFFERENCE_PERCENT = 20
_WINDOWS_HU = {"pelvis": (-300, 500), "thorax": (-1000, 500)}
_COLOURS = "ProtonVerify.Colours"
# Shares of the window, and their colours. Gamma's window is 1.5, so it turns from blue to red at 1.
_PALETTES = {
    "dose": {
        0: (0.2, 0.1, 0.6),
        0.25: (0.1, 0.6, 1),
        0.5: (0.2, 0.9, 0.4),
        0.75: (1, 0.85, 0.1),
        1: (0.85, 0.05, 0),
    },
    "difference": {0: (0.05, 0.25, 0.7), 0.5: (1, 1, 1), 1: (0.75, 0.05, 0.1)},
    "gamma": {0: (0.1, 0.35, 0.7), 0.666: (0.8, 0.9, 0.95), 0.667: (1, 0.5, 0.3), 1: (0.7, 0, 0.1)},
}


def _palette(name: str) -> Node:
    for node in nodes_of("vtkMRMLColorTableNode"):
        if node.GetAttribute(_COLOURS) == name:
            return node
    node = add_node("vtkMRMLColorTableNode", f"ProtonVerify {name}")
    node.SetAttribute(_COLOURS, name)
    node.SetTypeToUser()
    node.SetNumberOfColors(256)
    stops = _PALETTES[name]
    channels = [
        np.interp(np.arange(256) / 255, list(stops), channel)
        for channel in np.transpose(list(stops.values()))
    ]
    for n, colour in enumerate(zip(*channels, strict=True)):
        # Small differences are see-through.
        node.SetColor(n, str(n), *colour, min(abs(n - 127.5) / 40, 1) if name == "difference" else 1)
    return node


def _window(node: Node, low: float, high: float) -> Node:
    display = node.GetDisplayNode()
    display.AutoWindowLevelOff()
    display.SetWindowLevelMinMax(low, high)
    return display


def show_as_ct(node: Node, site: str) -> Node:
    _window(node, *_WINDOWS_HU[site])
    return node


def _wash(
    node: Node, palette: str, window: tuple[float, float], shown_from: float, title: str, labels: str
) -> Node:
    display = _window(node, *window)
    display.SetAndObserveColorNodeID(_palette(palette).GetID())
    display.SetThreshold(shown_from, 1e30)
    display.ApplyThresholdOn()
    legend = slicer.vtkSlicerColorLogic.AddDefaultColorLegendDisplayNode(node)
    legend.SetTitleText(title)
    legend.SetLabelFormat(labels)
    legend.SetNumberOfLabels(4 if palette == "gamma" else 5)
    legend.SetSize(0.2, 0.6)
    return node


def show_as_dose(node: Node, full_dose: float) -> Node:
    return _wash(node, "dose", (0, full_dose), WASH_FROM_SHARE * full_dose, dose_unit(node), "%.1f")


def show_as_pressure(node: Node) -> Node:
    return _wash(node, "dose", (0, highest(node)), WASH_FROM_SHARE * highest(node), "Pa", "%.0f")


def show_as_difference(node: Node) -> Node:
    return _wash(node, "difference", (-DIFFERENCE_PERCENT, DIFFERENCE_PERCENT), -1e30, "% of max.", "%.0f")


def show_as_gamma(node: Node) -> Node:
    return _wash(node, "gamma", (0, 1.5), 0, "Gamma", "%.1f")
