"""Folders of DICOM CT slices."""

from collections import defaultdict
from copy import deepcopy
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array
from pydicom.uid import CTImageStorage, generate_uid

from protonverify.core.errors import InputError
from protonverify.core.patient import Patient
from protonverify.core.volume import PhaseSeries, Volume
from protonverify.io import dicom
from protonverify.io.phases import stated_phase

FIRST_SERIES_NUMBER = 9001
_PHASE = "NominalPercentageOfRespiratoryPhase"


def _series_in(folder: Path) -> list[list[Dataset]]:
    series = defaultdict(list)
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        dataset = dicom.try_read(path) or Dataset()
        modality = dataset.get("Modality") or ""
        named_dicom = path.suffix.lower() == ".dcm" and not path.name.startswith(".")
        # Skipping a damaged slice at either end would shorten the CT unnoticed.
        if (modality == "CT" and "PixelData" not in dataset) or (named_dicom and len(modality) < 2):
            raise InputError(f"{path} is incomplete or damaged. Export it again.")
        if modality == "CT" and "LOCALIZER" not in dataset.get("ImageType", ()):
            # Some scanners put all the phases in one series.
            series[dataset.get("SeriesInstanceUID"), dataset.get(_PHASE)].append(dataset)
    if not series:
        raise InputError(f"{folder} holds no DICOM CT slices.")
    return list(series.values())


def _stack(slices: list[Dataset]) -> Volume:
    axes = dicom.plane_axes(slices[0])
    if not all(np.allclose(dicom.plane_axes(one), axes, atol=1e-3) for one in slices):
        raise InputError("The slices of the CT series are not parallel.")
    slices = sorted(slices, key=lambda one: axes[2] @ np.array(one.ImagePositionPatient, float))
    grid = dicom.stack_grid(slices[0], np.array([one.ImagePositionPatient for one in slices], float))
    hu = np.empty(grid.shape, np.float32)
    for plane, one in zip(hu, slices, strict=True):
        with dicom.reading(Path(one.filename)):
            plane[:] = pixel_array(one) * float(one.RescaleSlope) + float(one.RescaleIntercept)
            del one.PixelData
    return Volume(hu, grid, dicom.patient_of(slices[0]))


def slices_in(folder: Path) -> list[Dataset]:
    series = _series_in(folder)
    if len(series) > 1:
        raise InputError(
            f"{folder} holds {len(series)} CT series; expected one. Give the folder of one series."
        )
    return series[0]


def read_dicom_ct(folder: Path) -> Volume:
    with dicom.reading(folder):
        return _stack(slices_in(folder))


def _phase_of(dataset: Dataset) -> float:
    if (percent := dataset.get(_PHASE)) is not None:
        return float(percent) / 100
    description = str(dataset.get("SeriesDescription", ""))
    phase = stated_phase(description)
    if phase is None:
        raise InputError(
            f"The CT series '{description}' does not state one breathing phase, such as 30%. "
            "Remove it from the folder, or convert each phase to phase_NN.nrrd."
        )
    return phase


def read_dicom_series(folder: Path) -> PhaseSeries:
    """A 4D-CT or 4D-CBCT, or a single one."""
    series = _series_in(folder)
    with dicom.reading(folder):
        if len(series) == 1:
            return PhaseSeries.evenly_spaced([_stack(series[0])])
        series.sort(key=lambda slices: _phase_of(slices[0]))
        return PhaseSeries(tuple(map(_stack, series)), tuple(_phase_of(slices[0]) for slices in series))


def write_dicom_series(folder: Path, cts: dict[str, Volume], patient: Patient) -> None:
    """Upright CTs by their descriptions, each as a new, derived series in a folder of that name."""
    shared = dicom.new_object(CTImageStorage, "CT", patient)
    position = patient.position or "HFS"
    for number, (name, ct) in enumerate(cts.items(), FIRST_SERIES_NUMBER):
        (folder / name).mkdir()
        phase, grid = stated_phase(name), ct.grid
        series, title = deepcopy(shared), name if phase is None else f"{100 * phase:.0f}%"
        series.update(
            {
                "SeriesInstanceUID": generate_uid(),
                "SeriesNumber": number,
                "SeriesDescription": f"Synthetic CT {title}, research only",
                "ImageType": ["DERIVED", "SECONDARY", "AXIAL"],
                "DerivationDescription": "Calculated by ProtonVerify; for research only",
                "PatientPosition": position,
                "ImageOrientationPatient": list(map(dicom.decimal, grid.axes[:2].ravel())),
                "PixelSpacing": list(map(dicom.decimal, grid.spacing_mm[1::-1])),
                "SliceThickness": dicom.decimal(grid.spacing_mm[2]),
                "RescaleSlope": 1,
                "RescaleIntercept": 0,
                "RescaleType": "HU",
                **dict.fromkeys(("KVP", "AcquisitionNumber", "Laterality")),
            }
        )
        for k, plane in enumerate(np.rint(ct.values.clip(max=32767)).astype(np.int16)):
            series.set_pixel_data(plane, "MONOCHROME2", 16)  # which also gives the slice a new UID
            series.InstanceNumber = k + 1
            series.ImagePositionPatient = list(map(dicom.decimal, grid.to_patient((0, 0, k))))
            series.save_as(folder / name / f"CT{k + 1:04d}.dcm", enforce_file_format=True)
