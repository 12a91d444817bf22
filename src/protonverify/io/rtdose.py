"""DICOM RT Dose."""

import re
from pathlib import Path
from typing import Literal

import numpy as np
from pydicom.tag import Tag
from pydicom.uid import RTDoseStorage, RTIonPlanStorage, generate_uid

from protonverify.core.errors import InputError
from protonverify.core.volume import Dose, DoseKind, DoseOrigin
from protonverify.io import dicom

_WEIGHTINGS: dict[str, Literal["physical", "rbe"]] = {"PHYSICAL": "physical", "EFFECTIVE": "rbe"}
_SCALES: dict[str, Literal["gy", "relative"]] = {"GY": "gy", "RELATIVE": "relative"}
_NO_PLAN, _ALTERED = "plan unknown", "beams altered"
# By whether the dose is of some beams only, and whether it is of one fraction.
_SUMMATIONS = {
    (False, False): "PLAN",
    (False, True): "FRACTION_SESSION",
    (True, False): "BEAM",
    (True, True): "BEAM_SESSION",
}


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
        comment = str(dataset.get("DoseComment"))
        noise = re.search(r"Monte Carlo noise (\d+\.?\d*)%", comment)
        plan = next(iter(dataset.get("ReferencedRTPlanSequence", ())), dicom.item())
        groups = plan.get("ReferencedFractionGroupSequence", ()) if str(summation).startswith("BEAM") else ()
        origin = DoseOrigin(
            ""
            if _NO_PLAN in comment or _ALTERED in comment
            else str(plan.get("ReferencedSOPInstanceUID", "")),
            tuple(
                int(one.ReferencedBeamNumber)
                for group in groups
                for one in group.get("ReferencedBeamSequence", ())
            ),
            _ALTERED in comment,
        )
        return Dose(
            values, grid, dicom.patient_of(dataset), kind, None, float(noise[1]) if noise else 0, origin
        )


def write_rtdose(path: Path, dose: Dose) -> None:
    """What the dose does not state is written as a planning system would: RBE-weighted Gy for the course."""
    if dose.measured or dose.values.min() < 0:
        raise InputError("RTDOSE cannot hold negative or unmeasured voxels. Write this dose as .nrrd.")
    grid, beam_numbers, plan_uid = (
        dose.grid,
        dose.origin.beams,
        "" if dose.origin.altered else dose.origin.plan_uid,
    )
    remarks = ["Research only", *[_ALTERED if dose.origin.altered else _NO_PLAN] * (not plan_uid)]
    remarks += [f"Monte Carlo noise {dose.noise_percent:g}%"] * bool(dose.noise_percent)
    # Sixteen bits resolve 0.002% of the maximum, and some DICOM tools fail on 32.
    scaling = dicom.decimal(float(f"{(float(dose.values.max()) or 1) / 65_000:.4g}"))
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
            "BitsAllocated": 16,
            "BitsStored": 16,
            "HighBit": 15,
            "PixelRepresentation": 0,
            "DoseUnits": "RELATIVE" if dose.kind.scale == "relative" else "GY",
            "DoseType": "PHYSICAL" if dose.kind.weighting == "physical" else "EFFECTIVE",
            "DoseSummationType": _SUMMATIONS[bool(beam_numbers), dose.kind.period == "fraction"],
            "DoseComment": "; ".join(remarks),
            "ImageType": ["DERIVED", "SECONDARY", "DOSE"],
            "DoseGridScaling": scaling,
            "PixelData": np.rint(dose.values / np.float64(scaling)).astype("<u2").tobytes(),
        }
    )
    # The standard has no dose without a plan, so one of unknown or altered beams cites none that exists.
    plan = dicom.item(
        ReferencedSOPClassUID=RTIonPlanStorage, ReferencedSOPInstanceUID=plan_uid or generate_uid()
    )
    if beam_numbers or dose.kind.period == "fraction":
        plan.ReferencedFractionGroupSequence = [group := dicom.item(ReferencedFractionGroupNumber=1)]
        if beam_numbers:
            group.ReferencedBeamSequence = [dicom.item(ReferencedBeamNumber=n) for n in beam_numbers]
    dataset.ReferencedRTPlanSequence = [plan]
    dataset.save_as(path, enforce_file_format=True)
