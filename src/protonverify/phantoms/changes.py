"""How a patient on the day of treatment differs from the planning CT."""

import numpy as np

from protonverify.core.sampling import blur, resample, resample_averaging, smooth_noise
from protonverify.core.structures import centroid_mm, lung_mask
from protonverify.core.volume import Volume
from protonverify.motion.field import Field

FLUID_HU = 10.0


def changed_thorax(ct: Volume, tumour: Volume | None, rng: np.random.Generator) -> Volume:
    """Another lung density, weight and posture, a smaller tumour, a set-up error and often an effusion."""
    coarse = resample_averaging(ct, ct.grid.with_spacing(4), None)
    grid, lungs = coarse.grid, lung_mask(coarse.values)
    x, y, z = grid.coordinates_mm()

    def fine(values: np.ndarray) -> np.ndarray:
        return resample(Volume(values, grid), ct.grid, None).values

    aerated = np.clip(fine(blur(lungs, 0.8)) * 4, 0, 1) * np.clip((-300 - ct.values) / 300, 0, 1)
    hu = ct.values + aerated * fine(rng.uniform(-50, 50) + 12 * smooth_noise(grid, 60, rng))
    if lungs.any() and rng.random() < 0.5:
        points_mm = grid.points_mm(lungs)
        one_side = rng.choice((-1, 1)) * (x - points_mm[:, 0].mean()) > 0
        level_mm = (
            np.percentile(points_mm[:, 1], 99.5) - rng.uniform(10, 30) + 0.08 * (z - points_mm[:, 2].mean())
        )
        pooled = np.clip(fine(blur(lungs & one_side, 0.8)) * 6, 0, 1) * np.clip(
            fine(y - level_mm + 0 * x) / 2, 0, 1
        )
        hu += pooled * np.maximum(FLUID_HU - hu, 0)

    field = Field.random(grid, 1.2, 80, rng).on(grid)
    field.shift_mm[:] += np.clip(rng.normal(0, 1.5, 3), -3, 3)[:, None, None, None]
    thinner = rng.uniform(-0.01, 0.025)
    field.shift_mm[0] += thinner * (x - grid.centre_mm[0])
    field.shift_mm[1] += thinner * (y - grid.centre_mm[1])
    if tumour is not None:
        radius_mm = (3 * tumour.values.sum() * tumour.grid.voxel_cc * 1000 / (4 * np.pi)) ** (1 / 3)
        outwards_mm = np.array(np.broadcast_arrays(*grid.shifted(-centroid_mm(tumour)).coordinates_mm()))
        fading = np.exp(-((outwards_mm**2).sum(axis=0) / (1.6 * radius_mm) ** 2))
        field.shift_mm[:] += rng.uniform(0.1, 0.35) * fading * outwards_mm
    return field.warp(ct.with_values(np.maximum(hu, ct.values.min())))
