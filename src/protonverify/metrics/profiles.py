"""Dose along lines."""

import numpy as np

from protonverify.core.grid import Array
from protonverify.core.sampling import sample_points
from protonverify.core.structures import centroid_mm
from protonverify.core.volume import Dose

DIRECTIONS = ("left", "posterior", "superior")
OFFSETS_MM = np.arange(-80.0, 81.0)


def dose_profiles(doses: dict[str, Dose]) -> dict[str, Array]:
    """Along each patient axis, through the centre of the first dose's 50% isodose. NaN is unknown."""
    first = next(iter(doses.values()))
    centre_mm = centroid_mm(first.with_values(first.values / first.values.max()))
    profiles = {"offset_mm": OFFSETS_MM}
    for direction, axis in zip(DIRECTIONS, np.eye(3), strict=True):
        points_mm = centre_mm + np.outer(OFFSETS_MM, axis)
        for role, dose in doses.items():
            known = dose.grid.contains(points_mm) & (dose.measured or dose.grid).contains(points_mm)
            profiles[f"{role}: {direction}"] = np.where(known, sample_points(dose, points_mm, None), np.nan)
    return profiles
