"""DICOM RT Dose."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydicom.tag import Tag
from pydicom.uid import RTDoseStorage, RTIonPlanStorage

from protonverify.core.errors import InputError
from protonverify.core.volume import Dose, DoseKind
from protonverify.io import dicom

_WEIGHTINGS: dict[str, Literal["physical", "rbe"]] = {"PHYSICAL": "physical", "EFFECTIVE": "rbe"}
_SCALES: dict[str, Literal["gy", "relative"]] = {"GY": "gy", "RELATIVE": "relative"}


def read_rtdose(path: Path) -> Dose:
    with dicom.opened(path, "RTDOSE") as dataset:
        if not dataset.get("PixelData"):
            raise InputError(f"{path} holds no dose grid. Export the dose with its voxels.")
        # The offsets count from the first frame, or are absolute; their differences mean the same in both.
        offsets_mm = np.atleast_1d(np.array(dataset.GridFrameOffsetVector, float))
        origin_mm = np.array(dataset.ImagePositionPatient, float)
        grid = dicom.stack_grid(
            dataset, origin_mm + np.outer(offsets_mm - offsets_mm[0], dicom.plane_axes(dataset)[2])
        )
        summation = dataset.get("DoseSummationType")
        kind = DoseKind(
            _WEIGHTINGS.get(dataset.get("DoseType")),
            ("fraction" if summation.endswith("_SESSION") else "course") if summation else None,
            _SCALES.get(dataset.get("DoseUnits")),
        )
        values = dataset.pixel_array.astype(np.float32) * np.float32(dataset.DoseGridScaling)
        return Dose(values, grid, dicom.patient_of(dataset), kind)


def write_rtdose(path: Path, dose: Dose, plan_uid: str = "") -> None:
    """What the dose does not state is written as a planning system would: RBE-weighted Gy for the course."""
    if dose.measured or dose.values.min() < 0:
        raise InputError("RTDOSE cannot hold negative or unmeasured voxels. Write this dose as .nrrd.")
    grid = dose.grid
    scaling = dicom.decimal(float(f"{float(dose.values.max()) or 1:.3g}") / 2e9)
    handedness = np.sign(np.linalg.det(grid.axes))
    dataset = dicom.new_object(RTDoseStorage, "RTDOSE", dose.patient)
    dataset.update(
        {
            "InstanceNumber": 1,
            "ImagePositionPatient": list(map(dicom.decimal, grid.origin_mm)),
            "ImageOrientationPatient": list(map(dicom.decimal, grid.axes[:2].ravel())),
            "PixelSpacing": list(map(dicom.decimal, grid.spacing_mm[1::-1])),
            "SliceThickness": dicom.decimal(grid.spacing_mm[2]),
            "GridFrameOffsetVector": [
                dicom.decimal(handedness * k * grid.spacing_mm[2]) for k in range(grid.shape[0])
            ],
            "FrameIncrementPointer": Tag("GridFrameOffsetVector"),
            "NumberOfFrames": grid.shape[0],
            "Rows": grid.shape[1],
            "Columns": grid.shape[2],
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "BitsAllocated": 32,
            "BitsStored": 32,
            "HighBit": 31,
            "PixelRepresentation": 0,
            "DoseUnits": "RELATIVE" if dose.kind.scale == "relative" else "GY",
            "DoseType": "PHYSICAL" if dose.kind.weighting == "physical" else "EFFECTIVE",
            "DoseSummationType": "FRACTION_SESSION" if dose.kind.period == "fraction" else "PLAN",
            "DoseGridScaling": scaling,
            "PixelData": np.rint(dose.values / np.float64(scaling)).astype("<u4").tobytes(),
        }
    )
    if plan_uid:
        plan = dicom.item(ReferencedSOPClassUID=RTIonPlanStorage, ReferencedSOPInstanceUID=plan_uid)
        if dose.kind.period == "fraction":
            plan.ReferencedFractionGroupSequence = [dicom.item(ReferencedFractionGroupNumber=1)]
        dataset.ReferencedRTPlanSequence = [plan]
    dataset.save_as(path, enforce_file_format=True)
