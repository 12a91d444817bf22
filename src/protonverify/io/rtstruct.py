"""DICOM RT Structure Sets, as masks."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.grid import Array, Grid
from protonverify.core.structures import Structures, unused_name
from protonverify.core.volume import Volume
from protonverify.io import dicom

PIXEL_MM = 1.0
LONE_SLICE_MM = 2.0  # the thickness of a set that has all its contours in one plane


def read_rtstruct(path: Path) -> Structures:
    """Contours are placed by their coordinates; the slice UIDs that they cite are often stale."""
    with dicom.opened(path, "RTSTRUCT") as dataset:
        regions = {int(region.ROINumber): region for region in dataset.StructureSetROISequence}
        outlines: dict[str, dict[float, list[Array]]] = {}
        for region in dataset.ROIContourSequence:
            name = str(regions[int(region.ReferencedROINumber)].ROIName)
            planes = defaultdict(list)
            for contour in region.get("ContourSequence", ()):
                if contour.ContourGeometricType.startswith("CLOSED"):
                    # Parsing the text at once is fifty times faster than one Decimal String at a time.
                    points = np.array(contour.get_item("ContourData").value.rstrip(b"\0").split(b"\\"), float)
                    points = points.reshape(-1, 3)
                    if np.ptp(points[:, 2]) > dicom.SLICE_TOLERANCE_MM:
                        raise InputError(
                            f"The contours of '{name}' are not axial. Export them as a .seg.nrrd."
                        )
                    planes[round(points[0, 2], 2)].append(points)
            if planes:
                outlines[unused_name(name, outlines)] = planes
        frames = {str(region.ReferencedFrameOfReferenceUID) for region in regions.values()}
        if len(frames) != 1:
            raise InputError(
                f"The structures in {path} lie in {len(frames)} frames of reference; expected one."
            )
        patient = replace(dicom.patient_of(dataset), frame_of_reference_uid=frames.pop())
        gaps_mm = np.concatenate([[], *(np.diff(sorted(planes)) for planes in outlines.values())])
        slice_mm = float(np.median(gaps_mm)) if len(gaps_mm) else LONE_SLICE_MM
        return Structures({name: _rasterise(planes, slice_mm) for name, planes in outlines.items()}, patient)


def _rasterise(planes: dict[float, list[Array]], slice_mm: float) -> Volume:
    """Each contoured plane stands for a slab around it, so gaps in a structure stay gaps."""
    heights = np.array(sorted(planes))
    if len(heights) > 2:
        slice_mm = float(np.median(np.diff(heights)))
    points = np.concatenate([polygon for polygons in planes.values() for polygon in polygons])
    grid = Grid.covering(points, (PIXEL_MM, PIXEL_MM, slice_mm), (PIXEL_MM, PIXEL_MM, 1.49 * slice_mm))
    mask = np.zeros(grid.shape, bool)
    for k, height in enumerate(grid.coordinates_mm()[2].ravel()):
        nearest = heights[np.argmin(np.abs(heights - height))]
        if abs(nearest - height) < 0.75 * slice_mm:
            mask[k] = _fill([grid.to_index(polygon)[:, :2] for polygon in planes[nearest]], grid.shape[1:])
    return Volume(mask, grid)


def _fill(polygons: list[Array], shape: tuple[int, ...]) -> Array:
    """The even-odd rule over all polygons of a plane, which makes holes and keyholes come out right."""
    start = np.concatenate(polygons)
    end = np.concatenate([np.roll(polygon, -1, axis=0) for polygon in polygons])
    heights = np.arange(shape[0])[:, None]
    row, edge = np.nonzero((start[:, 1] <= heights) != (end[:, 1] <= heights))
    start, run = start[edge], (end - start)[edge]
    column = np.ceil(start[:, 0] + (row - start[:, 1]) * run[:, 0] / run[:, 1]).astype(int)
    crossings = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.add.at(crossings, (row, column), 1)
    return crossings.cumsum(axis=1, dtype=np.uint8)[:, :-1] % 2 == 1
