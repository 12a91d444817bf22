"""Proton radiography with a multi-layer ionisation chamber, by ray tracing from front to back.

A probe's depth-dose curve is the Gaussian-weighted sum of water's curve, shifted by the water-equivalent
thickness of each ray. The range error is the shift that makes two curves agree in least squares.
"""

from dataclasses import dataclass

import numpy as np
from numba import prange
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import maximum_filter

from protonverify.core.grid import Array, Grid
from protonverify.core.sampling import as_floats, blur, resample, resample_averaging, resample_mask
from protonverify.core.simd import kernel
from protonverify.core.structures import body_mask, index_spans, lung_mask
from protonverify.core.volume import Volume
from protonverify.dose import physics
from protonverify.dose.calibration import Calibration

ENERGY_MEV = 210.0
ENERGY_SPREAD_MEV = 1.5
SPOT_SIGMA_MM = 3.0
PROBE_SPACING_MM = (1.0, 2.0)  # to the left, and upwards
LUNG_BELOW_HU = -600
SEARCH_MM = 40  # larger errors get this value
LEAST_RESIDUAL_MM = 10  # with less range left the chamber does not see the whole peak
_RANGE_MM = float(physics.range_mm(ENERGY_MEV))
_LAYERS = int(_RANGE_MM) + 20  # of 1 mm of water


@dataclass(frozen=True, eq=False)
class Radiograph:
    """Maps on a grid that is one voxel deep."""

    reference_mm: Volume  # water-equivalent thickness
    evaluated_mm: Volume
    error_mm: Volume  # the range behind the evaluated CT minus that behind the reference; NaN if not scored
    through_lung: Array
    stopped_percent: float  # of the probes, which do not get through the patient and are not scored

    @property
    def metrics(self) -> dict[str, object]:
        errors_mm, scored = self.error_mm.values, ~np.isnan(self.error_mm.values)
        groups = {"all": scored, "lung": scored & self.through_lung, "non_lung": scored & ~self.through_lung}
        return {"stopped_percent": self.stopped_percent} | {
            name: {
                "probes": int(group.sum()),
                "mean_mm": float(errors_mm[group].mean()),
                "deviation_mm": float(errors_mm[group].std()),
                "mean_absolute_mm": float(np.abs(errors_mm[group]).mean()),
            }
            for name, group in groups.items()
            if group.any()
        }


def radiograph(reference: Volume, evaluated: Volume, within: Volume, calibration: Calibration) -> Radiograph:
    """Of two upright CTs. A probe is scored if all the tissue in its spot lies `within` the mask."""
    grid, seen = reference.grid, resample_mask(within, reference.grid)
    first, last = index_spans(seen)[2] + np.ceil(3 * SPOT_SIGMA_MM / grid.spacing_mm[2]) * np.array([-1, 1])
    slices = slice(max(int(first), 0), int(last) + 1)
    hu, seen = reference.values[slices], seen[slices]
    grid = Grid.create(hu.shape, grid.spacing_mm, grid.to_patient((0, 0, slices.start)))
    spacing_mm = (grid.spacing_mm[0], grid.extent_mm[1], grid.spacing_mm[2])
    flat = Grid.centred((hu.shape[0], 1, hu.shape[2]), spacing_mm, grid.centre_mm)
    probes = flat.with_spacing((PROBE_SPACING_MM[0], spacing_mm[1], PROBE_SPACING_MM[1]))

    def thickness_mm(ct: Volume) -> Volume:
        along_mm = calibration.stopping_power(resample(ct, grid, None)).values.sum(axis=1, keepdims=True)
        return resample_averaging(Volume(along_mm * grid.spacing_mm[1], flat), probes, None)

    def shadow(mask: Array) -> Array:
        return resample(Volume(mask.max(axis=1, keepdims=True), flat), probes, None).values >= 0.5

    thicknesses_mm, body = [thickness_mm(reference), thickness_mm(evaluated)], body_mask(hu)
    spot = 1 + 2 * np.ceil(2 * SPOT_SIGMA_MM / np.array(probes.spacing_mm[::-1])).astype(int)
    aimed = shadow(body) & ~maximum_filter(shadow(body & ~seen), spot)
    through = np.maximum(*(one.values for one in thicknesses_mm)) < _RANGE_MM - LEAST_RESIDUAL_MM
    errors_mm = np.full(probes.shape, np.nan, np.float32)
    curves = (depth_doses(one.values[:, 0])[(aimed & through)[:, 0]] for one in thicknesses_mm)
    errors_mm[aimed & through] = best_shifts_mm(*curves)
    return Radiograph(
        thicknesses_mm[0],
        thicknesses_mm[1],
        Volume(errors_mm, probes),
        shadow(lung_mask(hu) & (hu < LUNG_BELOW_HU)),
        float(100 * (aimed & ~through).sum() / max(aimed.sum(), 1)),
    )


def depth_doses(thickness_mm: Array) -> Array:
    """[row, column, mm]: each probe's curve, from SEARCH_MM before the chamber to as far behind it."""
    water = physics.depth_dose_mev_mm(np.array([ENERGY_MEV]), np.array([ENERGY_SPREAD_MEV]))[0]
    depths_mm = np.arange(-SEARCH_MM, 2 * (_LAYERS + SEARCH_MM) + 2)
    curve = as_floats(np.interp(depths_mm / physics.DEPTH_STEP_MM, np.arange(len(water)), water))
    shifted = sliding_window_view(curve, _LAYERS + 2 * SEARCH_MM)
    part, whole = np.modf(thickness_mm.clip(0, _LAYERS + SEARCH_MM))
    rays = shifted[whole.astype(int)]
    rays += part[:, :, None] * np.diff(shifted, axis=0)[whole.astype(int)]
    return blur(rays, (*np.divide(SPOT_SIGMA_MM, PROBE_SPACING_MM)[::-1], 0))


@kernel
def best_shifts_mm(reference: Array, evaluated: Array) -> Array:
    """For each row, the s that minimises sum (evaluated(d + s) - reference(d))^2 over the chamber.

    The best whole millimetre is refined by a parabola through its neighbours.
    """
    shifts_mm = np.empty(len(reference), np.float32)
    for probe in prange(len(reference)):
        measured = reference[probe, SEARCH_MM : SEARCH_MM + _LAYERS]
        costs = np.empty(2 * SEARCH_MM + 1, np.float32)
        best = 0
        for shift in range(len(costs)):
            moved, cost = evaluated[probe, shift:], np.float32(0)
            for depth in range(_LAYERS):
                cost += (moved[depth] - measured[depth]) ** 2
            costs[shift] = cost
            if cost < costs[best]:
                best = shift
        shifts_mm[probe] = best - SEARCH_MM
        if 0 < best < len(costs) - 1 and costs[best] > 0:
            before, after = costs[best - 1], costs[best + 1]
            shifts_mm[probe] += (before - after) / (2 * (before - 2 * costs[best] + after))
    return shifts_mm
