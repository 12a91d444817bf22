import time

import numpy as np
import slicer
import vtk

from protonverify_slicer.volumes import LPS_RAS


def node_ids():
    return {node.GetID() for node in slicer.mrmlScene.GetNodes()}


def wait_until(condition, seconds=900):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        slicer.app.processEvents()
        time.sleep(0.02)


def loaded_by_slicer(path):
    return slicer.app.applicationLogic().GetModuleLogic("Volumes").AddArchetypeVolume(str(path), path.stem, 0)


def linear_transform(rotation=((1, 0, 0), (0, 1, 0), (0, 0, 1)), offset_mm=(0, 0, 0)):
    """It moves points to rotation @ point + offset, in LPS."""
    matrix = np.eye(4)
    matrix[:3] = LPS_RAS[:, None] * np.column_stack([rotation * LPS_RAS, offset_mm])
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLLinearTransformNode")
    node.SetMatrixTransformToParent(slicer.util.vtkMatrixFromArray(matrix))
    return node


def spline_transform(offset_mm):
    """A shift in LPS, but one that Slicer must treat as a warp."""
    spline, source, target = vtk.vtkThinPlateSplineTransform(), vtk.vtkPoints(), vtk.vtkPoints()
    for corner in 200 * (np.indices((2, 2, 2)).reshape(3, -1).T - 0.5):
        source.InsertNextPoint(corner)
        target.InsertNextPoint(corner + LPS_RAS * offset_mm)
    spline.SetBasisToR()
    spline.SetSourceLandmarks(source)
    spline.SetTargetLandmarks(target)
    node = slicer.mrmlScene.AddNewNodeByClass("vtkMRMLTransformNode")
    node.SetAndObserveTransformToParent(spline)
    return node
