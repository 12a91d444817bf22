"""Synthetic CT from cone-beam CT."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.patient import same_patient
from protonverify.core.progress import track
from protonverify.core.sampling import resample, resample_averaging, resample_mask
from protonverify.core.volume import AIR_HU, PhaseSeries, Volume
from protonverify.workflows.cbct import ScannedSeries


@dataclass(frozen=True)
class SyntheticCTSettings:
    completed_from_planning: bool


def synthesise_ct(
    cbct: ScannedSeries, planning: PhaseSeries | None = None, weights: Path | None = None
) -> tuple[ScannedSeries, dict[str, Any]]:
    """The synthetic CT, and the card of the weights.

    With a planning CT the result lies on its grid, and what the scan did not see is copied from its nearest
    phase. Inside the scanned field no planning CT number is used.
    """
    from protonverify.networks.three_view import VOXEL_MM, ThreeView  # torch is slow to load
    from protonverify.networks.weights import load_weights

    if planning:
        require_placed(cbct, planning)
    model, card = load_weights(weights, ThreeView)
    grid = cbct.series.grid.with_spacing(VOXEL_MM)
    field = Volume(resample_mask(cbct.field, grid), grid)
    volumes = []
    for volume in track("Synthetic CT", [*cbct.series.volumes, *filter(None, [cbct.still])]):
        scanned = resample_averaging(volume, grid, None)
        volumes.append(scanned.with_values(np.where(field.values, model.predict(scanned.values), AIR_HU)))
    still = volumes.pop() if cbct.still else None
    synthetic = ScannedSeries(replace(cbct.series, volumes=tuple(volumes)), field, still)
    return (completed(synthetic, planning) if planning else synthetic), card


def require_placed(scanned: ScannedSeries, planning: PhaseSeries) -> None:
    today, planned = scanned.series.volumes[0].patient, planning.volumes[0].patient
    same_patient({"CBCT": replace(today, frame_of_reference_uid=""), "planning CT": planned})
    if len({today.frame_of_reference_uid, planned.frame_of_reference_uid} - {""}) > 1:
        raise InputError(
            "The CBCT and the planning CT have different frames of reference. "
            "Give the DICOM registration of the treated position with --registration."
        )
    if not planning.grid.contains(scanned.series.grid.centre_mm):
        raise InputError(
            "The CBCT's centre lies outside the planning CT. Move it to the treated position first."
        )


def completed(scanned: ScannedSeries, planning: PhaseSeries) -> ScannedSeries:
    require_placed(scanned, planning)
    grid = planning.grid
    # Only voxels that are interpolated wholly from scanned ones, or the air around the field would leak in.
    seen = resample(scanned.field, grid, 0).values > 0.999

    def laid_into(planned: Volume, volume: Volume) -> Volume:
        return planned.with_values(np.where(seen, resample(volume, grid, None).values, planned.values))

    series = scanned.series
    volumes = tuple(map(laid_into, map(planning.nearest, series.phases), series.volumes))
    still = scanned.still and laid_into(planning.average(), scanned.still)
    return ScannedSeries(replace(series, volumes=volumes), Volume(seen, grid), still)
