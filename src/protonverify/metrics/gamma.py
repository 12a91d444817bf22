"""The 3D gamma index (Low et al. 1998), with an interpolated search."""

from dataclasses import dataclass
from typing import cast

import numpy as np
from numba import prange

from protonverify.core.errors import InputError, require_between
from protonverify.core.grid import Array
from protonverify.core.sampling import as_floats, blur, is_inside, resample, trilinear
from protonverify.core.simd import kernel
from protonverify.core.volume import Dose, Volume

MAX_GAMMA = 1.5  # the search ends here, and worse voxels get this value
NOISE_SMOOTHING_VOXELS = 1.0
_INTERLEAVE = 64  # failing voxels cluster, so threads take every so-manieth one and not a block


@dataclass(frozen=True)
class GammaCriterion:
    dose_percent: float = 3.0  # of the reference's maximum
    distance_mm: float = 3.0
    threshold_percent: float = 10.0
    steps_per_distance: int = 10
    local: bool = False  # the dose criterion is then of the reference at each point

    def __post_init__(self) -> None:
        require_between("The gamma dose criterion in percent", self.dose_percent, 0.1, 100)
        require_between("The gamma distance in mm", self.distance_mm, 0.1, 50)
        require_between("The gamma threshold in percent", self.threshold_percent, 0, 100)


def without_noise(dose: Volume) -> Array:
    """For finding the maximum, which the highest of many noisy voxels overstates by several percent."""
    return blur(dose.values, 0.55) if getattr(dose, "noise_percent", 0) else dose.values


def gamma_index(
    reference: Volume, evaluated: Volume, criterion: GammaCriterion, mask: Array | None = None
) -> Volume:
    """On the reference's grid; NaN below the threshold and outside the mask."""
    considered = np.ones(reference.grid.shape, bool) if mask is None else mask
    peak = float(without_noise(reference).max(where=considered, initial=0))
    if peak <= 0:
        raise InputError("The reference dose is zero everywhere that the two doses can be compared.")
    scored = considered & (reference.values >= criterion.threshold_percent / 100 * peak)

    offsets = _shells(criterion.steps_per_distance)
    steps = offsets * criterion.distance_mm / evaluated.grid.spacing_mm
    centres = evaluated.grid.to_index(reference.grid.points_mm(scored))
    gamma = np.full(reference.grid.shape, np.nan, np.float32)
    doses = reference.values[scored]
    per_dose = (
        100 / criterion.dose_percent / np.maximum(doses if criterion.local else peak + 0 * doses, 1e-9 * peak)
    )
    if getattr(evaluated, "noise_percent", 0):
        reference, evaluated = _steadied(reference, cast(Dose, evaluated))
    arrays = (evaluated.values, centres, reference.values[scored], steps, (offsets**2).sum(axis=1), per_dose)
    gamma[scored] = _search(*map(as_floats, arrays))
    return Volume(gamma, reference.grid)


def _steadied(reference: Volume, noisy: Dose) -> tuple[Volume, Volume]:
    """A pair with the same differences, but no noise among which a search would find a match by chance.

    Two Monte Carlo doses share their noise, so their difference is kept whole. Against any other dose, the
    part of the difference that changes from voxel to voxel counts only beyond two standard deviations.
    """
    # Adding back the blur of what one blur removes keeps the shoulders of the dose where they are.
    blurred = blur(noisy.values, NOISE_SMOOTHING_VOXELS)
    smooth = noisy.with_values(blurred + blur(noisy.values - blurred, NOISE_SMOOTHING_VOXELS))
    smooth_here, noisy_here = (resample(one, reference.grid, None).values for one in (smooth, noisy))
    difference = noisy_here - reference.values
    if not getattr(reference, "noise_percent", 0):
        sigma_voxels = NOISE_SMOOTHING_VOXELS * np.divide(noisy.grid.spacing_mm, reference.grid.spacing_mm)
        # The stated noise holds at about three quarters of the maximum, and goes with the root of the dose.
        chance = 2 * noisy.noise_percent / 100 * np.sqrt(0.75 * smooth.values.max() * np.abs(smooth_here))
        difference -= np.clip(difference - blur(difference, sigma_voxels[::-1]), -chance, chance)
    return reference.with_values(smooth_here - difference), smooth


def _shells(steps_per_distance: int) -> Array:
    """Offsets in units of the distance criterion, nearest first: a cubic lattice drawn onto spheres.

    Spheres a step apart are the usual search. The plain lattice would pass up to three voxels more in 100.
    """
    reach = int(MAX_GAMMA * steps_per_distance)
    lattice = np.indices((2 * reach + 1,) * 3).reshape(3, -1).T - reach
    radius = np.linalg.norm(lattice, axis=1, keepdims=True)
    return (lattice * np.rint(radius) / np.maximum(radius, 1) / steps_per_distance)[
        np.argsort(radius.ravel())
    ]


def pass_percent(gamma: Volume) -> float:
    return float(100 * np.count_nonzero(gamma.values <= 1) / np.count_nonzero(~np.isnan(gamma.values)))


@kernel
def _search(
    evaluated: Array, centres: Array, doses: Array, steps: Array, costs: Array, per_dose: Array
) -> Array:
    """Try offsets from the nearest outwards, until distance alone costs more than the best found."""
    gamma = np.empty(len(doses), np.float32)
    for first in prange(_INTERLEAVE):
        for point in range(first, len(doses), _INTERLEAVE):
            best = MAX_GAMMA**2
            for n in range(len(costs)):
                if costs[n] >= best:
                    break
                i, j, k = (
                    centres[point, 0] + steps[n, 0],
                    centres[point, 1] + steps[n, 1],
                    centres[point, 2] + steps[n, 2],
                )
                if is_inside(evaluated, i, j, k):
                    best = min(
                        best,
                        costs[n] + ((trilinear(evaluated, i, j, k) - doses[point]) * per_dose[point]) ** 2,
                    )
            gamma[point] = np.sqrt(best)
    return gamma
