"""A grid of rays that diverge as a beam's spots do."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numba import prange

from protonverify.core.grid import Array, Grid
from protonverify.core.plan import Beam
from protonverify.core.sampling import as_floats, is_inside, trilinear
from protonverify.core.simd import kernel
from protonverify.core.volume import Volume


@dataclass(frozen=True, eq=False)
class BeamsEye:
    """Arrays are [plane, y, x]. x and y are taken in the isocentre plane; depth counts from that plane."""

    beam: Beam
    x_mm: Array
    y_mm: Array
    depth_mm: Array

    @classmethod
    def through(
        cls, beam: Beam, grid: Grid, xy_mm: Array, margin_mm: float, ray_mm: float, step_mm: float
    ) -> BeamsEye:
        """Rays around the given (x, y), which run through the whole of a grid."""
        depths_mm = beam.to_beams_eye(grid.corners_mm)[:, 2]
        low, high = (
            np.floor((xy_mm.min(axis=0) - margin_mm) / ray_mm),
            (xy_mm.max(axis=0) + margin_mm) / ray_mm,
        )
        x_mm, y_mm = (np.arange(start, stop + 1) * ray_mm for start, stop in zip(low, high, strict=True))
        return cls(
            beam, x_mm, y_mm, np.arange(depths_mm.min() - step_mm / 2, depths_mm.max() + step_mm, step_mm)
        )

    @property
    def ray_mm(self) -> float:
        return self.x_mm[1] - self.x_mm[0]

    @property
    def step_mm(self) -> float:
        return self.depth_mm[1] - self.depth_mm[0]

    @property
    def magnification(self) -> Array:
        """[plane, (x, y)]"""
        return 1 + self.depth_mm[:, None] / self.beam.source_distance_mm

    @property
    def _to_patient(self) -> Array:
        return np.vstack([np.column_stack([self.beam.axes.T, self.beam.isocentre_mm]), [0, 0, 0, 1]])

    def sample(self, volume: Volume) -> Array:
        """The volume along the rays, and zero outside it."""
        to_index = np.linalg.inv(volume.grid.affine) @ self._to_patient
        return _sample(
            *map(
                as_floats, (volume.values, to_index, self.x_mm, self.y_mm, self.depth_mm, self.magnification)
            )
        )

    def water_depth_mm(self, stopping_power: Volume) -> Array:
        slope_x, slope_y = (
            self.x_mm / self.beam.source_distance_mm[0],
            self.y_mm / self.beam.source_distance_mm[1],
        )
        crossed_mm = self.sample(stopping_power)
        crossed_mm *= as_floats(self.step_mm * np.sqrt(1 + slope_x**2 + slope_y[:, None] ** 2))
        total_mm = np.zeros_like(crossed_mm[0])
        for plane in crossed_mm:  # each becomes the depth at its own middle
            total_mm += plane
            plane[:] = total_mm - plane / 2
        return crossed_mm

    def add_to(self, values: Array, target: Volume) -> None:
        first = as_floats(np.array([self.x_mm[0], self.y_mm[0], self.depth_mm[0]]))
        to_beam = as_floats(np.linalg.inv(self._to_patient) @ target.grid.affine)
        _add_to(
            values, to_beam, first, self.ray_mm, self.step_mm, *self.beam.source_distance_mm, target.values
        )


@kernel
def _sample(
    values: Array, to_index: Array, x_mm: Array, y_mm: Array, depth_mm: Array, magnification: Array
) -> Array:
    out = np.empty((len(depth_mm), len(y_mm), len(x_mm)), np.float32)
    for plane in prange(len(depth_mm)):
        depth = depth_mm[plane]
        for row in range(len(y_mm)):
            y = y_mm[row] * magnification[plane, 1]
            for column in range(len(x_mm)):
                x = x_mm[column] * magnification[plane, 0]
                i = to_index[0, 0] * x + to_index[0, 1] * y + to_index[0, 2] * depth + to_index[0, 3]
                j = to_index[1, 0] * x + to_index[1, 1] * y + to_index[1, 2] * depth + to_index[1, 3]
                k = to_index[2, 0] * x + to_index[2, 1] * y + to_index[2, 2] * depth + to_index[2, 3]
                out[plane, row, column] = trilinear(values, i, j, k) if is_inside(values, i, j, k) else 0
    return out


@kernel
def _add_to(
    values: Array,
    to_beam: Array,
    first: Array,
    ray_mm: float,
    step_mm: float,
    source_x: float,
    source_y: float,
    out: Array,
) -> None:
    for k in prange(out.shape[0]):
        for j in range(out.shape[1]):
            for i in range(out.shape[2]):
                x = to_beam[0, 0] * i + to_beam[0, 1] * j + to_beam[0, 2] * k + to_beam[0, 3]
                y = to_beam[1, 0] * i + to_beam[1, 1] * j + to_beam[1, 2] * k + to_beam[1, 3]
                depth = to_beam[2, 0] * i + to_beam[2, 1] * j + to_beam[2, 2] * k + to_beam[2, 3]
                column = (x / (1 + depth / source_x) - first[0]) / ray_mm
                row = (y / (1 + depth / source_y) - first[1]) / ray_mm
                plane = (depth - first[2]) / step_mm
                if is_inside(values, column, row, plane):
                    out[k, j, i] += trilinear(values, column, row, plane)
