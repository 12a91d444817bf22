"""Protons in water: stopping power, range, depth dose and scattering."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import cumulative_trapezoid
from scipy.ndimage import gaussian_filter1d

from protonverify.core.grid import Array
from protonverify.core.materials import WATER_ELECTRONS_PER_DALTON, WATER_EXCITATION_EV

PROTON_MEV = 938.272
ELECTRON_MEV = 0.510999
WATER_BETHE_MEV_MM = 0.0307075 * WATER_ELECTRONS_PER_DALTON  # K Z/A at 1 g/cm^3
WATER_RADIATION_LENGTH_MM = 360.8
GRAY_PER_MEV_MM3 = 1.602177e-7

# Bortfeld's model (Med Phys 24, 2024; 1997) of nuclear reactions.
PROTONS_LOST_PER_MM = 0.0012
LOCAL_SHARE_OF_NUCLEAR_ENERGY = 0.6

DEPTH_STEP_MM = 0.125


def stopping_power_mev_mm(energy_mev: Array, excitation_ev: float = WATER_EXCITATION_EV) -> Array:
    """Bethe's formula; shell and density corrections hardly change a range in water."""
    gamma = 1 + energy_mev / PROTON_MEV
    beta_squared = 1 - gamma**-2
    logarithm = np.log(2 * ELECTRON_MEV * beta_squared * gamma**2 * 1e6 / excitation_ev)
    return WATER_BETHE_MEV_MM / beta_squared * (logarithm - beta_squared)


_ENERGIES_MEV = np.geomspace(0.3, 400, 2000)
_RANGES_MM = cumulative_trapezoid(1 / stopping_power_mev_mm(_ENERGIES_MEV), _ENERGIES_MEV, initial=0)


def range_mm(energy_mev: ArrayLike) -> Array:
    return np.interp(np.asarray(energy_mev, float), _ENERGIES_MEV, _RANGES_MM)


def energy_mev(residual_range_mm: ArrayLike) -> Array:
    return np.interp(np.asarray(residual_range_mm, float), _RANGES_MM, _ENERGIES_MEV, left=0)


def energy_with_same_range_mev(fitted_mev: Array, excitation_ev: float) -> Array:
    """For energies that were fitted to measured ranges with another excitation energy of water."""
    ranges_mm = cumulative_trapezoid(
        1 / stopping_power_mev_mm(_ENERGIES_MEV, excitation_ev), _ENERGIES_MEV, initial=0
    )
    return energy_mev(np.interp(fitted_mev, _ENERGIES_MEV, ranges_mm))


def straggling_mm(energy_mev: Array) -> Array:
    """The deviation of the range, from Bohr's variance of the energy loss."""
    gamma = 1 + _ENERGIES_MEV / PROTON_MEV
    variance_mev2_mm = WATER_BETHE_MEV_MM * ELECTRON_MEV * (gamma**2 + 1) / 2
    variance_mm2 = cumulative_trapezoid(
        variance_mev2_mm / stopping_power_mev_mm(_ENERGIES_MEV) ** 3, _ENERGIES_MEV, initial=0
    )
    return np.sqrt(np.interp(energy_mev, _ENERGIES_MEV, variance_mm2))


def momentum_velocity_mev(energy_mev: Array) -> Array:
    return energy_mev * (energy_mev + 2 * PROTON_MEV) / (energy_mev + PROTON_MEV)


def range_spread_mm(mean_mev: Array, spread_mev: Array) -> Array:
    """The deviation of the range: straggling, and the beam's own spread of energies."""
    return np.hypot(straggling_mm(mean_mev), spread_mev / stopping_power_mev_mm(mean_mev))


def surviving_share(full_range_mm: Array, depth_mm: Array) -> Array:
    residual_mm = np.maximum(full_range_mm - depth_mm, 0)
    return (1 + PROTONS_LOST_PER_MM * residual_mm) / (1 + PROTONS_LOST_PER_MM * full_range_mm)


def depth_dose_mev_mm(mean_mev: Array, spread_mev: Array) -> Array:
    """Energy that a proton leaves per mm of water, [energy, depth / DEPTH_STEP_MM], ending in zeros."""
    ranges_mm, spreads_mm = range_mm(mean_mev)[:, None], range_spread_mm(mean_mev, spread_mev)
    count = int((ranges_mm.max() + 5 * spreads_mm.max()) / DEPTH_STEP_MM) + 2
    edges_mm = (np.arange(count + 1) - 0.5) * DEPTH_STEP_MM
    energy, surviving = energy_mev(ranges_mm - edges_mm), surviving_share(ranges_mm, edges_mm)
    lost = surviving[:, 1:] * -np.diff(energy) + LOCAL_SHARE_OF_NUCLEAR_ENERGY * energy[:, 1:] * -np.diff(
        surviving
    )
    curves = [
        gaussian_filter1d(curve, spread / DEPTH_STEP_MM, mode="nearest")
        for curve, spread in zip(lost / DEPTH_STEP_MM, spreads_mm, strict=True)
    ]
    return np.array(curves, np.float32)


def scattering_variance_mm2(full_range_mm: Array, depth_mm: Array, step_mm: float) -> Array:
    """Fermi-Eyges lateral variance along paths, given water-equivalent depth [path, step]."""
    residual_mm = full_range_mm[:, None] - depth_mm
    momentum_velocity = momentum_velocity_mev(energy_mev(np.maximum(residual_mm, 1)))
    highland_mev = 13.6 * (1 + 0.038 * np.log(full_range_mm[:, None] / WATER_RADIATION_LENGTH_MM))
    crossed = np.gradient(depth_mm, axis=1) * (residual_mm > 0) / WATER_RADIATION_LENGTH_MM
    kicks = (highland_mev / momentum_velocity) ** 2 * crossed
    path_mm = np.arange(depth_mm.shape[1]) * step_mm
    zeroth, first, second = (np.cumsum(kicks * path_mm**power, axis=1) for power in range(3))
    return np.maximum(zeroth * path_mm**2 - 2 * first * path_mm + second, 0)
