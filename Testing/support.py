"""What several test files use."""

import json
import os
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom.uid import CTImageStorage, RTStructureSetStorage, generate_uid

from protonverify.cli.main import main
from protonverify.core.errors import InputError
from protonverify.core.grid import Grid
from protonverify.core.patient import Patient
from protonverify.core.plan import Beam, Plan
from protonverify.core.volume import Dose, Volume
from protonverify.io import dicom
from protonverify.io.volumes import read_structures
from protonverify.peers.process import require_peer
from protonverify.workflows.dose import GENERIC_SITE, DoseCalculator, DoseSettings

DATA = Path(os.environ.get("PROTONVERIFY_DATA") or Path(__file__).parents[2] / "shared" / "data")
PATIENT = Patient("ID-1", "Phantom^Water", "1.2.3", "1.2.3.4", "HFS")


def real_data(name):
    if not (DATA / name).exists():
        pytest.skip(f"{name} is not under PROTONVERIFY_DATA")
    return DATA / name


def need_peer(name):
    try:
        require_peer(name)
    except InputError as error:
        pytest.skip(str(error))


def refused(cause):
    return pytest.raises(InputError, match=cause)


def command(*words):
    """What a successful command prints with --json."""
    with redirect_stdout(StringIO()) as printed:
        assert main([*map(str, words), "--json", "--quiet"]) == 0
    return json.loads(printed.getvalue())


def relative_error(found, expected):
    return np.linalg.norm(np.subtract(found, expected, dtype=float)) / np.linalg.norm(expected)


def filled(grid, function):
    """function(L, P, S) at every voxel."""
    return np.broadcast_to(function(*grid.coordinates_mm()), grid.shape).astype(np.float32)


def ball(grid, radius_mm, centre_mm=(0, 0, 0)):
    return filled(grid.shifted(-np.array(centre_mm)), lambda x, y, z: x**2 + y**2 + z**2 <= radius_mm**2) > 0


def gaussian_dose(grid, centre_mm=(0, 0, 0), sigma_mm=12.0, peak_gy=2.0):
    squared_mm2 = filled(grid.shifted(-np.array(centre_mm)), lambda x, y, z: x**2 + y**2 + z**2)
    return Dose(peak_gy * np.exp(-squared_mm2 / (2 * sigma_mm**2)), grid)


def water_cube(side_mm=160, voxel_mm=2.0):
    """A CT of water in air, centred on the origin."""
    grid = Grid.centred((round(side_mm / voxel_mm) + 10,) * 3, voxel_mm)
    inside = filled(grid, lambda x, y, z: np.maximum(np.maximum(abs(x), abs(y)), abs(z)) < side_mm / 2)
    return Volume(1000 * inside - 1000, grid)


def spot_plan(energy_mev, position_mm=((0, 0),), gantry_deg=0.0, couch_deg=0.0, patient_position="HFS"):
    """A billion protons in each spot."""
    positions = np.array(position_mm, float)
    energies, protons = np.full(len(positions), float(energy_mev)), np.full(len(positions), 1e9)
    beam = Beam(
        "spots",
        gantry_deg,
        couch_deg,
        (0, 0, 0),
        (2000, 2500),
        patient_position,
        energies,
        positions,
        protons,
    )
    return Plan((beam,), "PV-GENERIC", meterset_unit="NP")


def dose_of(plan, ct, grid=None, site=GENERIC_SITE, **settings):
    """By pencil beam unless another engine is named."""
    return DoseCalculator(plan, DoseSettings(**{"engine": "pencil", **settings}), site).dose_on(ct, grid)


def as_itk(volume):
    image = sitk.GetImageFromArray(volume.values)
    image.SetSpacing(volume.grid.spacing_mm)
    image.SetOrigin(volume.grid.origin_mm)
    image.SetDirection(volume.grid.axes.T.ravel().tolist())
    return image


def write_dicom_ct(folder, ct, patient=PATIENT, **elements):
    """Slices under names that say nothing of their order."""
    folder.mkdir(parents=True, exist_ok=True)
    series, grid, paths = generate_uid(), ct.grid, []
    for k, plane in enumerate(ct.values):
        dataset = dicom.new_object(CTImageStorage, "CT", patient)
        dataset.set_pixel_data(np.rint(plane + 1024).astype(np.uint16), "MONOCHROME2", 16)
        dataset.update(
            {
                "SeriesInstanceUID": series,
                "PatientPosition": patient.position,
                "ImagePositionPatient": list(map(dicom.decimal, grid.to_patient((0, 0, k)))),
                "ImageOrientationPatient": list(map(dicom.decimal, grid.axes[:2].ravel())),
                "PixelSpacing": list(grid.spacing_mm[1::-1]),
                "RescaleSlope": 1,
                "RescaleIntercept": -1024,
                **elements,
            }
        )
        paths.append(folder / f"{dataset.SOPInstanceUID[::-1]}.dcm")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def circle(radius_mm, z_mm, centre_mm=(20, -30)):
    angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
    x, y = centre_mm[0] + radius_mm * np.cos(angles), centre_mm[1] + radius_mm * np.sin(angles)
    return np.column_stack([x, y, np.full(90, z_mm)])


def outlined(folder, polygons):
    dataset = dicom.new_object(RTStructureSetStorage, "RTSTRUCT", PATIENT)
    frame = PATIENT.frame_of_reference_uid
    dataset.StructureSetROISequence = [
        dicom.item(ROINumber=7, ROIName="Ring", ReferencedFrameOfReferenceUID=frame)
    ]
    contours = [
        dicom.item(ContourGeometricType="CLOSED_PLANAR", ContourData=list(map(dicom.decimal, one.ravel())))
        for one in polygons
    ]
    dataset.ROIContourSequence = [dicom.item(ReferencedROINumber=7, ContourSequence=contours)]
    dataset.save_as(folder / "rs.dcm", enforce_file_format=True)
    return read_structures(folder / "rs.dcm").find("ring")
