"""Painting a CT from soft-edged solids."""

import itertools
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import make_interp_spline

from protonverify.core.grid import Array, Grid
from protonverify.core.sampling import smooth_noise
from protonverify.core.structures import Structures
from protonverify.core.volume import AIR_HU, Volume
from protonverify.motion.field import Field

FAT_HU = -100.0
MUSCLE_HU = 48.0
NOISE_HU = 9.0


@dataclass(frozen=True, eq=False)
class Phantom:
    ct: Volume
    structures: Structures

    def deformed(self, field: Field, grid: Grid | None = None) -> "Phantom":
        grid = grid or self.ct.grid
        masks = {name: field.warp(mask, 0, grid) for name, mask in self.structures.masks.items()}
        return Phantom(field.warp(self.ct, None, grid), Structures(masks))


@dataclass(frozen=True, eq=False)
class Solid:
    """Signed distance to a surface, negative inside, within a window of the canvas."""

    window: tuple[slice, ...]
    distance_mm: Array

    def grown(self, by_mm: float | Array) -> "Solid":
        return Solid(
            self.window, self.distance_mm - (by_mm[self.window] if isinstance(by_mm, np.ndarray) else by_mm)
        )


class Canvas:
    MARGIN_MM = 12.0  # how far a solid may grow

    def __init__(self, grid: Grid, rng: np.random.Generator) -> None:
        self.grid, self.rng = grid, rng
        self.hu = np.full(grid.shape, AIR_HU, np.float32)
        self.masks: dict[str, Array] = {}
        self.x, self.y, self.z = grid.coordinates_mm()

    def texture(self, scale_mm: ArrayLike) -> Array:
        return smooth_noise(self.grid, scale_mm, self.rng)

    def _around(self, low_mm: Array, high_mm: Array) -> tuple[tuple[slice, ...], list[Array]]:
        first = np.clip(np.floor(self.grid.to_index(low_mm - self.MARGIN_MM)), 0, self.grid.size).astype(int)
        last = np.clip(np.ceil(self.grid.to_index(high_mm + self.MARGIN_MM)) + 1, 0, self.grid.size).astype(
            int
        )
        i, j, k = map(slice, first, last)
        return (k, j, i), [self.x[:, :, i], self.y[:, j], self.z[k]]

    def ellipsoid(self, centre_mm: ArrayLike, radii_mm: ArrayLike, squareness: float = 2.0) -> Solid:
        centre, radii = (
            np.asarray(centre_mm, np.float32),
            np.broadcast_to(np.asarray(radii_mm, np.float32), 3),
        )
        window, axes = self._around(centre - radii, centre + radii)
        scaled = [
            np.abs(axis - middle) / radius + 1e-3
            for axis, middle, radius in zip(axes, centre, radii, strict=True)
        ]
        level = sum(part**squareness for part in scaled) ** (1 / squareness)
        slope = np.sqrt(
            sum((part ** (squareness - 1) / radius) ** 2 for part, radius in zip(scaled, radii, strict=True))
        )
        return Solid(window, (level - 1) * level ** (squareness - 1) / slope)

    def tube(self, *knots: ArrayLike) -> Solid:
        """A smooth tube through knots (x, y, z, radius)."""
        path = np.array(knots, np.float32)
        if len(path) > 2:
            path = make_interp_spline(np.arange(len(path)), path, k=2)(
                np.linspace(0, len(path) - 1, 2 * len(path) + 1)
            )
        path = path.astype(np.float32)
        window, axes = self._around(
            path[:, :3].min(axis=0) - path[:, 3].max(), path[:, :3].max(axis=0) + path[:, 3].max()
        )
        distance = np.full(self.hu[window].shape, np.inf, np.float32)
        for start, end in itertools.pairwise(path):
            run = end - start
            offsets = [(axis - start[n], run[n]) for n, axis in enumerate(axes)]
            along = np.clip(sum(offset * step for offset, step in offsets) / (run[:3] @ run[:3]), 0, 1)
            across = np.sqrt(sum((offset - along * step) ** 2 for offset, step in offsets))
            np.minimum(distance, across - start[3] - along * run[3], out=distance)
        return Solid(window, distance)

    def coverage(self, solid: Solid) -> Array:
        """The share of each voxel of the whole canvas that the solid fills."""
        share = np.zeros(self.grid.shape, np.float32)
        share[solid.window] = self._share(solid)
        return share

    def _share(self, solid: Solid) -> Array:
        return np.clip(0.5 - solid.distance_mm / self.grid.spacing_mm[0], 0, 1)

    def paint(self, solid: Solid, hu: float | Array, name: str = "", within: Array | None = None) -> None:
        share = self._share(solid) if within is None else self._share(solid) * within[solid.window]
        self.hu[solid.window] += share * (
            np.broadcast_to(np.float32(hu), self.hu.shape)[solid.window] - self.hu[solid.window]
        )
        for other in self.masks.keys() - {name}:
            self.masks[other][solid.window] *= 1 - share
        if name:
            mask = self.masks.setdefault(name, np.zeros(self.grid.shape, np.float32))
            np.maximum(mask[solid.window], share, out=mask[solid.window])

    def paint_bones(self, solids: list[Solid], cortex_mm: float, marrow_hu: Array) -> None:
        """All shells first, so that parts which touch share one marrow space."""
        cortex_hu = self.rng.uniform(550, 950)
        for solid in solids:
            self.paint(solid, cortex_hu)
        for solid in solids:
            self.paint(solid.grown(-cortex_mm), marrow_hu)

    def finish(self, irregularity_mm: float) -> Phantom:
        """Bend the ideal shapes, so that no two patients are alike, and add the scanner's noise."""
        masks = {name: Volume(mask, self.grid) for name, mask in self.masks.items()}
        bend = Field.random(self.grid, irregularity_mm / 3, 24, self.rng) + Field.random(
            self.grid, irregularity_mm, 90, self.rng
        )
        phantom = Phantom(Volume(self.hu, self.grid), Structures(masks)).deformed(bend)
        hu = phantom.ct.values
        hu += (hu > AIR_HU + 20) * NOISE_HU * self.rng.standard_normal(hu.shape, np.float32)
        return phantom
