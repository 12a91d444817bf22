"""Segmentation nodes to and from masks."""

import colorsys
from pathlib import Path
from typing import Any

import numpy as np
import slicer
import vtk
from vtk.util.numpy_support import numpy_to_vtk

from protonverify.core.errors import InputError
from protonverify.core.structures import Material, Structures, unused_name
from protonverify.core.volume import Volume
from protonverify.io.segments import write_segments
from protonverify_slicer.scene import Node, add_node
from protonverify_slicer.volumes import in_world, to_ras

GOLDEN_SHARE = 0.382  # hues this far apart stay distinct however many there are


def segment_ids(node: Node | None) -> dict[str, str]:
    """By name; a repeated name is numbered."""
    ids: dict[str, str] = {}
    for one in node.GetSegmentation().GetSegmentIDs() if node else ():
        ids[unused_name(node.GetSegmentation().GetSegment(one).GetName(), ids)] = one  # type: ignore[union-attr]
    return ids


def mask_of(node: Node, segment_id: str) -> Volume | None:
    """In the world, on the segment's own voxels; None if it is empty."""
    image, logic = slicer.vtkOrientedImageData(), slicer.vtkSlicerSegmentationsModuleLogic
    if not logic.GetSegmentBinaryLabelmapRepresentation(node, segment_id, image, False):
        raise InputError(f"The segments of '{node.GetName()}' cannot be converted to binary labelmaps.")
    if image.IsEmpty():
        return None
    # Segments may share one labelmap, and a converted one has its own label.
    values = in_world(image, None, 0).values
    label = node.GetSegmentation().GetSegment(segment_id).GetLabelValue()
    values[:] = (
        values == label if node.GetSegmentation().ContainsRepresentation("Binary labelmap") else values > 0
    )
    return in_world(image, node.GetParentTransformNode(), 0) if values.any() else None


def _material_of(segment: Any) -> Material:
    tags = {}
    for key in Material("any", 1).as_tags():
        segment.GetTag(key, value := vtk.reference(""))
        tags[key] = value.get()
    return Material.from_tags(tags)


def export_structures(node: Node, folder: Path) -> Path:
    folder.mkdir()
    for n, (name, segment_id) in enumerate(segment_ids(node).items()):
        if mask := mask_of(node, segment_id):
            material = _material_of(node.GetSegmentation().GetSegment(segment_id))
            write_segments(folder / f"{n:03d}.seg.nrrd", Structures({name: mask}, materials={name: material}))
    if not any(folder.iterdir()):
        raise InputError(f"'{node.GetName()}' holds no segment with any voxels.")
    return folder


def add_segmentation(structures: Structures, name: str) -> Node:
    node = add_node("vtkMRMLSegmentationNode", name)
    node.CreateDefaultDisplayNodes()
    node.GetDisplayNode().SetVisibility2DFill(False)  # a fill would tint the dose wash
    for n, (title, mask) in enumerate(structures.masks.items()):
        image = slicer.vtkOrientedImageData()
        image.SetDimensions(*mask.grid.size)
        image.SetImageToWorldMatrix(to_ras(mask.grid))
        image.GetPointData().SetScalars(
            numpy_to_vtk((mask.values >= 0.5).astype(np.uint8).ravel(), deep=True)
        )
        segment_id = node.AddSegmentFromBinaryLabelmapRepresentation(
            image, title, colorsys.hsv_to_rgb(n * GOLDEN_SHARE % 1, 0.7, 0.85)
        )
        for tag in structures.materials.get(title, Material()).as_tags().items():
            node.GetSegmentation().GetSegment(segment_id).SetTag(*tag)
    return node
