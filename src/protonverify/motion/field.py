"""Displacement fields. A field D pulls values back: warped(x) = volume(x + D(x))."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from protonverify.core.grid import Array, Grid
from protonverify.core.sampling import AnyVolume, resample, sample_displaced, sample_points, smooth_noise
from protonverify.core.volume import Volume


@dataclass(frozen=True, eq=False)
class Field:
    shift_mm: Array  # [LPS, k, j, i]
    grid: Grid

    @classmethod
    def zero(cls, grid: Grid) -> Field:
        return cls(np.zeros((3, *grid.shape), np.float32), grid)

    @classmethod
    def random(cls, grid: Grid, rms_mm: float, scale_mm: float, rng: np.random.Generator) -> Field:
        coarse = grid.with_spacing(scale_mm / 6)
        return cls(np.array([rms_mm * smooth_noise(coarse, scale_mm, rng) for _ in range(3)]), coarse)

    @property
    def components(self) -> list[Volume]:
        return [Volume(component, self.grid) for component in self.shift_mm]

    def __mul__(self, factor: float) -> Field:
        return Field(self.shift_mm * np.float32(factor), self.grid)

    def __add__(self, other: Field) -> Field:
        return Field(self.shift_mm + other.on(self.grid).shift_mm, self.grid)

    def on(self, grid: Grid) -> Field:
        return Field(
            np.array([resample(component, grid, None).values for component in self.components]), grid
        )

    def at(self, points_mm: Array) -> Array:
        return np.stack([sample_points(component, points_mm, None) for component in self.components], axis=-1)

    def warp(self, volume: AnyVolume, fill: float | None = None, grid: Grid | None = None) -> AnyVolume:
        """On the volume's own grid unless another is given; the field's grid must be parallel to it."""
        grid = grid or volume.grid
        return replace(
            volume, values=sample_displaced(volume, grid, fill, self.shift_mm, self.grid), grid=grid
        )

    def carry(self, other: Field) -> Field:
        """other(x + self(x))"""
        return Field(
            np.array([self.warp(part, None, self.grid).values for part in other.components]), self.grid
        )

    def then(self, other: Field) -> Field:
        """The field of stepping along this one and then along the other."""
        return self + self.carry(other)

    def inverse(self, iterations: int = 12) -> Field:
        """By the fixed point E(x) = -D(x + E(x)), damped so that strong compression converges too."""
        inverse = self * -1
        for _ in range(iterations):
            inverse = inverse * 0.4 + inverse.carry(self) * -0.6
        return inverse

    def jacobian(self) -> Volume:
        """The volume that each voxel draws from, relative to its own. The grid must be upright."""
        spacing_mm = self.grid.spacing_mm[::-1]
        rows = np.array([np.gradient(component, *spacing_mm)[::-1] for component in self.shift_mm])
        rows[range(3), range(3)] += 1
        return Volume((rows[0] * np.cross(rows[1], rows[2], axis=0)).sum(axis=0), self.grid)
