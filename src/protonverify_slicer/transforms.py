"""Any Slicer transform, or a sequence of them, as displacement fields over the planning 4D-CT."""

from pathlib import Path
from typing import Any

import numpy as np
import slicer
import vtk
from vtk.util.numpy_support import numpy_to_vtk, vtk_to_numpy

from protonverify.core.errors import InputError
from protonverify.core.grid import Grid
from protonverify.core.volume import AIR_HU, phase_name
from protonverify.io.images import write_layers
from protonverify_slicer.scene import Node, as_sequence
from protonverify_slicer.series import frames_of, phases_of
from protonverify_slicer.volumes import LPS_RAS, volume_of

NODE_MM = 6.0


def _region(planning: list[Node]) -> Grid:
    frame, placed_by = next(iter(phases_of(planning).values()))
    return volume_of(frame, AIR_HU, placed_by).grid.upright(NODE_MM)


def _write_field(path: Path, transform: Any, grid: Grid) -> None:
    """Sampled, because ITK cannot read the inverted transforms that Slicer can hold."""
    points_mm = grid.points_mm(np.ones(grid.shape, bool)) * LPS_RAS
    points, moved = vtk.vtkPoints(), vtk.vtkPoints()
    points.SetData(numpy_to_vtk(points_mm))
    transform.TransformPoints(points, moved)
    shift_mm = (vtk_to_numpy(moved.GetData()) - points_mm) * LPS_RAS
    write_layers(path, shift_mm.T.reshape(3, *grid.shape).astype(np.float32), grid, {})


def export_alignment(node: Node, planning: list[Node], stem: Path) -> Path:
    transform = vtk.vtkGeneralTransform()
    node.GetTransformFromWorld(transform)
    _write_field(path := stem.with_suffix(".nrrd"), transform, _region(planning))
    return path


def export_motion(node: Node, planning: list[Node], folder: Path) -> Path:
    """The transforms act in the planning 4D-CT's own coordinates, beneath its parent transform."""
    sequence, phases = as_sequence(node), phases_of(planning)
    frames = frames_of(sequence) if sequence.IsA("vtkMRMLSequenceNode") else []
    if len(frames) != len(phases) or not frames[0].IsA("vtkMRMLTransformNode"):
        raise InputError(f"'{node.GetName()}' is not a sequence of {len(phases)} transforms, one to a phase.")
    whole = as_sequence(planning[0])
    volumes = (
        frames_of(whole) if whole.IsA("vtkMRMLSequenceNode") else [volume for volume, _ in phases.values()]
    )
    folder.mkdir()
    region = _region(planning)
    for phase, (volume, placed_by) in phases.items():
        to_world, transform = vtk.vtkGeneralTransform(), vtk.vtkGeneralTransform()
        slicer.vtkMRMLTransformNode.GetTransformBetweenNodes(
            placed_by.GetParentTransformNode(), None, to_world
        )
        for part in (to_world, frames[volumes.index(volume)].GetTransformFromParent(), to_world.GetInverse()):
            transform.Concatenate(part)
        _write_field(folder / f"{phase_name(phase)}.nrrd", transform, region)
    return folder
