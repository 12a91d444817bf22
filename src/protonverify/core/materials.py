"""The stopping power of a material relative to water's, for protons of 100 MeV."""

import numpy as np
from numpy.typing import ArrayLike

from protonverify.core.grid import Array

AIR_STOPPING_POWER = 0.00106
WATER_EXCITATION_EV = 75.0  # ICRU 49, on which PSTAR rests
GEANT4_WATER_EXCITATION_EV = 78.0  # ICRU 90, as in TOPAS and MCsquare
WATER_ELECTRONS_PER_DALTON = 0.555087
_BETHE_EV = 1.91e5  # 2 m c^2 beta^2 gamma^2 exp(-beta^2)

# H, C, N, O, P and Ca, with the excitation energies that they have in compounds (ICRU 37).
_ELECTRONS_PER_DALTON = np.array([0.99212, 0.49954, 0.49976, 0.50002, 0.48428, 0.49903])
_EXCITATION_EV = np.array([19.2, 81, 82, 106, 195.5, 215.8])
_ELEMENTS_EXCITATION_EV = np.array([19.2, 81, 82, 95, 173, 191])  # which Geant4 uses in tissue too
# Schneider, Bortfeld and Schlegel's tissues (2000): the lowest CT number of each, and its percent of H, C, N,
# P and Ca by mass. The rest is oxygen. Skeletal tissues between the last two mix marrow with cortical bone.
_TISSUES = {
    -1050: (0, 0, 76.5, 0, 0),
    -950: (10.4, 10.6, 3.1, 0.2, 0),
    -120: (11.6, 68.3, 0.2, 0, 0),
    -82: (11.3, 56.9, 0.9, 0, 0),
    -52: (11.0, 46.0, 1.5, 0.1, 0),
    -22: (10.8, 35.7, 2.2, 0.1, 0),
    8: (10.6, 28.5, 2.6, 0.1, 0),
    19: (10.4, 13.5, 3.0, 0.2, 0),
    80: (9.5, 21.0, 6.3, 0, 0),
    120: (9.5, 45.7, 2.5, 2.1, 4.5),
    1500: (3.4, 15.6, 4.2, 10.4, 22.6),
}
TISSUES_FROM_HU = np.array([*list(_TISSUES)[:-1], *range(200, 1501, 100)])


def from_electron_density(
    density: ArrayLike, excitation_ev: ArrayLike, water_ev: float = WATER_EXCITATION_EV
) -> Array:
    """The density is relative to water's."""
    return np.multiply(density, np.log(np.divide(_BETHE_EV, excitation_ev)) / np.log(_BETHE_EV / water_ev))


def _tissue_stopping_powers(elements_ev: Array, water_ev: float) -> Array:
    *soft, marrow, cortex = np.array(list(_TISSUES.values()), float)
    volume_share = np.linspace(0, 1, 15)[:, None]
    mass_share = 1.9 * volume_share / (1.9 * volume_share + 1.09 * (1 - volume_share))
    percent = np.vstack([soft, marrow + mass_share * (cortex - marrow)])
    electrons = np.insert(percent, 3, 100 - percent.sum(axis=1), axis=1) / 100 * _ELECTRONS_PER_DALTON
    excitation_ev = np.exp(electrons @ np.log(elements_ev) / electrons.sum(axis=1))
    return from_electron_density(electrons.sum(axis=1) / WATER_ELECTRONS_PER_DALTON, excitation_ev, water_ev)


# At 1 g/cm^3, in the order of TISSUES_FROM_HU. Densities that were fitted in MCsquare need the second.
TISSUE_STOPPING_POWERS = _tissue_stopping_powers(_EXCITATION_EV, WATER_EXCITATION_EV)
GEANT4_TISSUE_STOPPING_POWERS = _tissue_stopping_powers(_ELEMENTS_EXCITATION_EV, GEANT4_WATER_EXCITATION_EV)

# For an override that states only a density: tissues up to cortical bone, then titanium and steel.
_MASS_DENSITIES = (0.0012, 0.3, 0.93, 1.0, 1.06, 1.2, 1.9, 4.5, 8.0)
_ELECTRON_DENSITIES = (0.00108, 0.298, 0.932, 1.0, 1.05, 1.166, 1.762, 3.73, 6.72)
_STOPPING_POWERS = (0.00106, 0.298, 0.955, 1.0, 1.053, 1.165, 1.69, 3.2, 5.55)


def from_density_alone(density: float, of_electrons: bool) -> float:
    densities = _ELECTRON_DENSITIES if of_electrons else _MASS_DENSITIES
    return density * float(np.interp(density, densities, np.divide(_STOPPING_POWERS, densities)))
