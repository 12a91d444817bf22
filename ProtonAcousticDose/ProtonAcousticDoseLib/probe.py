"""The probe as a markups plane, and the box that it images as a model."""

import numpy as np
import vtk

from protonverify.acoustics.probe import Pose, Probe
from protonverify.core.grid import vector
from protonverify_slicer.scene import Node, add_node
from protonverify_slicer.volumes import LPS_RAS, to_ras

_BOX = "ProtonVerifyBox"
_GOLD = (1.0, 0.8, 0.1)


def pose_of(plane: Node) -> Pose:
    centre, along_row, along_column, normal = np.zeros((4, 3))
    plane.GetCenterWorld(centre)
    plane.GetAxesWorld(along_row, along_column, normal)
    return Pose(*(vector(part * LPS_RAS) for part in (centre, normal, along_row)))


def move_probe(plane: Node, pose: Pose) -> None:
    box = Probe().box(pose)
    modifying = plane.StartModify()
    plane.SetCenterWorld(pose.centre_mm * LPS_RAS)
    plane.SetAxesWorld(*(box.axes * LPS_RAS))
    plane.EndModify(modifying)
    draw_box(plane)


def add_probe(pose: Pose) -> Node:
    plane, width_mm = add_node("vtkMRMLMarkupsPlaneNode", "Probe"), Probe.elements[1] * Probe.pitch_mm
    plane.CreateDefaultDisplayNodes()
    plane.SetPlaneType(plane.PlaneTypePointNormal)
    plane.SetSizeMode(plane.SizeModeAbsolute)
    plane.SetSize(width_mm, width_mm)
    display = plane.GetDisplayNode()
    display.SetSelectedColor(*_GOLD)
    display.SetPropertiesLabelVisibility(False)
    display.SetHandlesInteractive(True)
    display.SetTranslationHandleVisibility(True)
    display.SetRotationHandleVisibility(True)
    display.SetScaleHandleVisibility(False)

    box = add_node("vtkMRMLModelNode", "Imaged box")
    box.CreateDefaultDisplayNodes()
    box.SetSelectable(False)
    box.GetDisplayNode().SetColor(*_GOLD)
    box.GetDisplayNode().SetOpacity(0.15)
    box.GetDisplayNode().SetVisibility2D(True)
    plane.SetNodeReferenceID(_BOX, box.GetID())
    move_probe(plane, pose)
    return plane


def show_handles(plane: Node | None, shown: bool) -> None:
    if plane and plane.GetDisplayNode():
        plane.GetDisplayNode().SetHandlesInteractive(shown)


def draw_box(plane: Node) -> None:
    if not (model := plane.GetNodeReference(_BOX)):
        return
    grid, cube = Probe().box(pose_of(plane)), vtk.vtkCubeSource()
    cube.SetBounds(*(bound for count in grid.size for bound in (-0.5, count - 0.5)))
    transform, placed = vtk.vtkTransform(), vtk.vtkTransformPolyDataFilter()
    transform.SetMatrix(to_ras(grid))
    placed.SetTransform(transform)
    placed.SetInputConnection(cube.GetOutputPort())
    placed.Update()
    model.SetAndObservePolyData(placed.GetOutput())
