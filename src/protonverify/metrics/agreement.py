"""Voxel-by-voxel agreement of two doses or two CTs, on the reference's grid."""

from dataclasses import dataclass, replace

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.grid import Array
from protonverify.core.patient import same_patient
from protonverify.core.sampling import blur, box_mask, resample, resample_mask
from protonverify.core.structures import body_mask
from protonverify.core.volume import Dose, DoseKind, Volume
from protonverify.metrics.gamma import GammaCriterion, gamma_index, pass_percent, without_noise

ISODOSES_PERCENT = (10, 25, 50, 75, 90)


def dice(first: Array, second: Array) -> float:
    return float(2 * np.count_nonzero(first & second) / (np.count_nonzero(first) + np.count_nonzero(second)))


def _errors(reference: Array, evaluated: Array, unit: str) -> dict[str, float]:
    """The mean error is reference minus evaluated, as in the synthetic-CT paper."""
    error = np.subtract(reference, evaluated, dtype=float)
    return {
        f"rmse{unit}": float(np.sqrt(np.mean(error**2))),
        f"mae{unit}": float(np.abs(error).mean()),
        f"me{unit}": float(error.mean()),
    }


def _overlap(reference: Volume, evaluated: Volume, mask: Array) -> Array:
    overlap = mask & box_mask(evaluated.grid, reference.grid)
    if not overlap.any():
        raise InputError(
            "The two volumes have no region in common. Check that they are in the same coordinates."
        )
    return overlap


@dataclass(frozen=True, eq=False)
class DoseAgreement:
    reference: Dose  # both as they were compared, so scaled if they were normalised
    evaluated: Dose
    known: Array  # on the reference's grid
    gamma: Volume
    criterion: GammaCriterion
    metrics: dict[str, float]

    def difference_percent(self) -> Volume:
        """Evaluated minus reference, over the reference's maximum; zero where either is unknown."""
        expected, grid = self.reference.values, self.reference.grid
        difference = (resample(self.evaluated, grid, None).values - expected) * self.known
        return Volume(difference * (100 / expected[self.known].max()), grid)

    @property
    def caption(self) -> str:
        criterion = f"{self.criterion.dose_percent:g}%/{self.criterion.distance_mm:g} mm"
        kind = "Local gamma" if self.criterion.local else "Gamma"
        return f"{kind} {criterion}: {self.metrics['gamma_pass_percent']:.1f}% pass"


def _continued(dose: Dose) -> Dose:
    """With its edge values carried beyond its measured box, so that interpolation meets no false zeros."""
    if dose.measured is None or dose.measured.matches(dose.grid):
        return dose
    inside = box_mask(dose.measured, dose.grid)
    nearby = blur(dose.values, 0.5) / np.maximum(blur(inside, 0.5), 1e-9)
    return dose.with_values(np.where(inside, dose.values, nearby))


def compare_doses(
    reference: Dose, evaluated: Dose, criterion: GammaCriterion, normalise: bool = False
) -> DoseAgreement:
    """Voxels where either dose is unknown are left out. `normalise` scales each to a maximum of 1 there."""
    same_patient({"reference dose": reference.patient, "evaluated dose": evaluated.patient})
    evaluated, known = _continued(evaluated), np.ones(reference.grid.shape, bool)
    for box in filter(None, (reference.measured, evaluated.measured)):
        known &= box_mask(box, reference.grid)
    known = _overlap(reference, evaluated, known)
    expected, found = reference.values[known], resample(evaluated, reference.grid, None).values[known]
    if normalise:
        if min(expected.max(), found.max()) <= 0:
            raise InputError("A dose that is zero everywhere cannot be normalised.")
        peaks = (
            without_noise(reference)[known].max(),
            found.max() * without_noise(evaluated).max() / evaluated.values.max(),
        )
        relative = DoseKind(scale="relative")
        reference = replace(reference, values=reference.values / peaks[0], kind=relative)
        evaluated = replace(evaluated, values=evaluated.values / peaks[1], kind=relative)
        expected, found = expected / peaks[0], found / peaks[1]
    else:
        reference.kind.require_like(evaluated.kind)
    gamma = gamma_index(reference, evaluated, criterion, known)
    peak = without_noise(reference)[known].max()
    hot = reference.values >= criterion.threshold_percent / 100 * peak
    metrics = {
        "gamma_pass_percent": pass_percent(gamma),
        **_errors(expected, found, "" if normalise else "_gy"),
        **{
            f"dice_{level}": dice(expected >= level / 100 * peak, found >= level / 100 * peak)
            for level in ISODOSES_PERCENT
        },
        "compared_percent": float(100 * np.count_nonzero(hot & known) / np.count_nonzero(hot)),
    }
    return DoseAgreement(reference, evaluated, known, gamma, criterion, metrics)


def compare_images(reference: Volume, evaluated: Volume, within: Volume | None = None) -> dict[str, float]:
    """Inside the reference's body, as far as the evaluated image and the mask `within` reach."""
    same_patient({"reference image": reference.patient, "evaluated image": evaluated.patient})
    body = body_mask(reference.values)
    region = _overlap(
        reference, evaluated, body if within is None else body & resample_mask(within, reference.grid)
    )
    errors = _errors(
        reference.values[region], resample(evaluated, reference.grid, None).values[region], "_hu"
    )
    return errors | {"compared_percent": float(100 * np.count_nonzero(region) / np.count_nonzero(body))}
