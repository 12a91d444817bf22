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

    model, card = load_weights(weights, ThreeView)
    grid = cbct.series.grid.with_spacing(VOXEL_MM)
    field = Volume(resample_mask(cbct.field, grid), grid)
    volumes = []
    for volume in track("Synthetic CT", cbct.series.volumes):
        scanned = resample_averaging(volume, grid, None)
        volumes.append(scanned.with_values(np.where(field.values, model.predict(scanned.values), AIR_HU)))
    synthetic = ScannedSeries(replace(cbct.series, volumes=tuple(volumes)), field)
    return (completed(synthetic, planning) if planning else synthetic), card


def completed(scanned: ScannedSeries, planning: PhaseSeries) -> ScannedSeries:
    same_patient({"CBCT": scanned.series.volumes[0].patient, "planning CT": planning.volumes[0].patient})
    grid = planning.grid
    if not grid.contains(scanned.series.grid.centre_mm):
        raise InputError(
            "The CBCT's centre lies outside the planning CT. Move it to the treated position first."
        )
    # Only voxels that are interpolated wholly from scanned ones, or the air around the field would leak in.
    seen = resample(scanned.field, grid, 0).values > 0.999
    volumes = tuple(
        planning.nearest(phase).with_values(
            np.where(seen, resample(volume, grid, None).values, planning.nearest(phase).values)
        )
        for volume, phase in zip(scanned.series.volumes, scanned.series.phases, strict=True)
    )
    return ScannedSeries(replace(scanned.series, volumes=volumes), Volume(seen, grid))
