"""A cone-beam scan as a folder: RTK's geometry and projection files, and a JSON file for the rest."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from protonverify.cbct.geometry import Geometry, Scan
from protonverify.core.errors import InputError, require_readable_version
from protonverify.core.grid import Grid, vector
from protonverify.core.patient import Patient
from protonverify.io.images import read_layers, write_layers
from protonverify.io.scan_files import GEOMETRY_FILE, PROJECTIONS_FILE, SCAN_FILE, require_scan_files

FORMAT_VERSION = 1
_DISTANCES = ("SourceToIsocenterDistance", "SourceToDetectorDistance")
_OFFSETS = ("ProjectionOffsetX", "ProjectionOffsetY")
_UNMODELLED = (
    *("InPlaneAngle", "OutOfPlaneAngle", "SourceOffsetX", "SourceOffsetY", "RadiusCylindricalDetector"),
)


def write_scan(folder: Path, scan: Scan) -> None:
    folder.mkdir(exist_ok=True)
    geometry = scan.geometry
    stack = Grid.create(scan.line_integrals.shape, (*geometry.pixel_mm, 1), (*geometry.first_pixel_mm, 0))
    write_layers(folder / PROJECTIONS_FILE, scan.line_integrals[None], stack, {})

    root = ElementTree.Element("RTKThreeDCircularGeometry", version="3")
    source_mm, detector_mm = geometry.source_isocentre_mm, geometry.source_detector_mm
    for tag, distance_mm in zip(_DISTANCES, (source_mm, detector_mm), strict=True):
        ElementTree.SubElement(root, tag).text = str(distance_mm)
    for angle_deg in geometry.gantry_deg:
        sin, cos = np.sin(np.radians(angle_deg)), np.cos(np.radians(angle_deg))
        matrix = [-detector_mm * cos, 0, detector_mm * sin, 0, 0, -detector_mm, 0, 0, sin, 0, cos, -source_mm]
        view = ElementTree.SubElement(root, "Projection")
        ElementTree.SubElement(view, "GantryAngle").text = str(angle_deg)
        ElementTree.SubElement(view, "Matrix").text = " ".join(map(str, matrix))
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(folder / GEOMETRY_FILE, xml_declaration=True)

    stated = {
        "format_version": FORMAT_VERSION,
        "isocentre_mm": geometry.isocentre_mm,
        "frame_of_reference_uid": scan.patient.frame_of_reference_uid,
        "times_s": scan.times_s.tolist(),
        "breathing": scan.breathing.tolist(),
    }
    (folder / SCAN_FILE).write_text(json.dumps(stated, indent=1))


def read_scan(folder: Path) -> Scan:
    require_scan_files(folder)
    layers, stack, _ = read_layers(folder / PROJECTIONS_FILE)
    if len(layers) != 1 or not np.allclose(stack.axes, np.eye(3)):
        raise InputError(f"{folder / PROJECTIONS_FILE} is not one stack of unrotated projections.")
    try:
        stated = json.loads((folder / SCAN_FILE).read_bytes())
        require_readable_version(folder, stated["format_version"], FORMAT_VERSION)
        geometry = _read_geometry(folder / GEOMETRY_FILE, stack, stated["isocentre_mm"])
        times_s, breathing = (np.array(stated[name], float) for name in ("times_s", "breathing"))
    except InputError:
        raise
    except (ElementTree.ParseError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"The scan in {folder} is incomplete or damaged ({error!r}).") from error
    patient = Patient(frame_of_reference_uid=stated.get("frame_of_reference_uid", ""))
    return Scan(layers[0].astype(np.float32, copy=False), geometry, times_s, breathing, patient)


def _read_geometry(path: Path, stack: Grid, isocentre_mm: list[float]) -> Geometry:
    root = ElementTree.parse(path).getroot()
    views = root.findall("Projection")
    if not views:
        raise InputError(f"{path} lists no projections; expected an RTK geometry.")

    def of_each_view(tag: str) -> list[float]:
        """RTK writes a value that all views share once, and leaves out zeros."""
        return [float(view.findtext(tag) or root.findtext(tag) or 0) for view in views]

    def shared(tag: str) -> float:
        values = of_each_view(tag)
        if np.ptp(values) > 0.01:
            raise InputError(f"{tag} varies among the views of {path}; expected one value for the scan.")
        return values[0]

    for tag in _UNMODELLED:
        if any(of_each_view(tag)):
            raise InputError(f"{path} sets {tag}; expected a flat, upright detector and a centred source.")
    source_mm, detector_mm = map(shared, _DISTANCES)
    offset_u_mm, offset_v_mm = map(shared, _OFFSETS)
    return Geometry(
        np.array(of_each_view("GantryAngle")),
        vector(np.reshape(isocentre_mm, 3)),
        source_mm,
        detector_mm,
        (stack.shape[2], stack.shape[1]),
        stack.spacing_mm[:2],
        (stack.origin_mm[0] + offset_u_mm, stack.origin_mm[1] + offset_v_mm),
    )
