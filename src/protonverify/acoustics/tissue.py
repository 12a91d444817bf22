"""Thermoacoustic tissue properties from CT numbers: Table 1 of the proton-acoustic paper."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from protonverify.core.grid import Array, Grid
from protonverify.core.sampling import blur, resample
from protonverify.core.volume import AIR_HU, Volume


@dataclass(frozen=True)
class Tissue:
    name: str
    from_hu: float
    sound_speed_m_s: float
    density_kg_m3: float
    grueneisen: float
    attenuation_db_cm_mhz: float


TISSUES = (
    Tissue("water", -np.inf, 1500, 1000, 0.11, 0.0022),  # stands in for air and gas, as in the paper
    Tissue("fat", -200, 1480, 920, 0.80, 0.5),
    Tissue("soft tissue", -50, 1540, 1040, 0.30, 1.0),
    Tissue("bone", 100, 2000, 1900, 0.80, 10.0),
)
SOURCE_SMOOTHING_VOXELS = 0.9  # the width of k-Wave's Blackman window


@dataclass(frozen=True, eq=False)
class Medium:
    """A tissue index for every voxel of a grid with equal spacings."""

    grid: Grid
    labels: Array
    tissues: tuple[Tissue, ...] = TISSUES

    @classmethod
    def from_ct(cls, ct: Volume, grid: Grid, tissues: tuple[Tissue, ...] = TISSUES) -> Medium:
        # Thresholding after resampling keeps the CT's own voxel steps out of a tilted grid.
        hu = resample(ct, grid, AIR_HU).values
        return cls(
            grid, np.digitize(hu, [tissue.from_hu for tissue in tissues[1:]]).astype(np.uint8), tissues
        )

    def map_of(self, quantity: str) -> Array:
        return np.array([getattr(tissue, quantity) for tissue in self.tissues], np.float32)[self.labels]

    @property
    def pascal_per_gray(self) -> Array:
        """rho Gamma: the pressure that a physical dose raises."""
        return self.map_of("density_kg_m3") * self.map_of("grueneisen")

    def wave_source_pa(self, physical_dose_gy: Array) -> Array:
        """p0 = Gamma rho D, smoothed to the band that the grid can carry."""
        return blur(self.pascal_per_gray * physical_dose_gy, SOURCE_SMOOTHING_VOXELS)
