"""Folders of DICOM CT slices."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from protonverify.core.errors import InputError
from protonverify.core.volume import PhaseSeries, Volume
from protonverify.io import dicom
from protonverify.io.phases import stated_phase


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
            series[dataset.get("SeriesInstanceUID")].append(dataset)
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


def read_dicom_ct(folder: Path) -> Volume:
    series = _series_in(folder)
    if len(series) > 1:
        raise InputError(
            f"{folder} holds {len(series)} CT series; expected one. Give the folder of one series."
        )
    with dicom.reading(folder):
        return _stack(series[0])


def _phase_of(dataset: Dataset) -> float:
    if (percent := dataset.get("NominalPercentageOfRespiratoryPhase")) is not None:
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
    """A 4D-CT stored as one series to a phase, or a single CT."""
    series = _series_in(folder)
    with dicom.reading(folder):
        if len(series) == 1:
            return PhaseSeries.evenly_spaced([_stack(series[0])])
        series.sort(key=lambda slices: _phase_of(slices[0]))
        return PhaseSeries(tuple(map(_stack, series)), tuple(_phase_of(slices[0]) for slices in series))
