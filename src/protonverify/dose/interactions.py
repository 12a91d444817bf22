"""What befalls a proton in water, tabulated against its remaining range for the Monte Carlo kernel.

The nuclear data follow the integrals of ICRU Report 63 for oxygen, and the proton-proton cross-section is
Fippel and Soukup's fit (2004). Per water-equivalent millimetre, other tissues react much as water does.
"""

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.special import ndtri

from protonverify.core.grid import Array
from protonverify.dose import physics

ENTRIES_PER_MM = 8
LONGEST_RANGE_MM = 560
OXYGEN_PER_BARN_MM = 0.003343
SCATTERING_LENGTH_MM = 468.8
ELASTIC_MOMENTUM_MEV = 115.0  # the RMS that a nucleus takes up, from the width of the diffraction peak
ELASTIC_RECOIL_MEV = ELASTIC_MOMENTUM_MEV**2 / (2 * 14_899)
SEPARATION_MEV = 7.0
FAST_FROM_SHARE = 0.15  # of the primary's energy; slower secondaries count as absorbed on the spot

_MEV = (6, 7, 10, 14, 20, 30, 50, 70, 100, 150, 200, 250)
_INELASTIC_BARN = (0, 0.21, 0.42, 0.51, 0.53, 0.50, 0.40, 0.333, 0.297, 0.295, 0.295, 0.295)
_ELASTIC_BARN = (0, 0, 0, 0.5, 0.9, 0.9, 0.57, 0.40, 0.24, 0.12, 0.085, 0.08)
# Shares of the primary's energy: with fast protons and deuterons, and with all that stops within millimetres.
_FAST_SHARE = (0, 0, 0, 0.1, 0.28, 0.32, 0.37, 0.39, 0.415, 0.465, 0.495, 0.52)
_LOCAL_SHARE = (0.2, 0.2, 0.38, 0.38, 0.29, 0.27, 0.23, 0.23, 0.23, 0.20, 0.185, 0.17)
_FORWARDNESS = (1, 1, 1, 1.5, 2, 2.7, 4, 5.2, 6.9, 8.2, 8.8, 9)  # Kalbach's slope at the primary's energy

# The columns of `RANGE_TABLE`.
(
    ENERGY,
    SCATTERING,
    SCATTERING_ONSET,
    STRAGGLING,
    ANY_NUCLEAR,
    ELASTIC,
    ON_HYDROGEN,
    FAST_ODDS,
    FORWARDNESS,
) = range(9)


def _tabulate() -> tuple[Array, Array]:
    range_mm = np.arange(LONGEST_RANGE_MM * ENTRIES_PER_MM) / ENTRIES_PER_MM
    energy_mev = physics.energy_mev(range_mm)
    inelastic, elastic, fast_share, local_share, forwardness = (
        np.interp(energy_mev, _MEV, column)
        for column in (_INELASTIC_BARN, _ELASTIC_BARN, _FAST_SHARE, _LOCAL_SHARE, _FORWARDNESS)
    )
    inelastic, elastic = OXYGEN_PER_BARN_MM * inelastic, OXYGEN_PER_BARN_MM * elastic
    above_mev = np.maximum(energy_mev, 10)
    on_hydrogen = (0.315 * above_mev**-1.126 + 3.78e-6 * above_mev) / 10 * (energy_mev > 10)
    # Gottschalk's differential Moliere scattering power (2010). The onset is times ln(1 - (pv / pv0)^2).
    pv_mev = physics.momentum_velocity_mev(np.maximum(energy_mev, 5))
    rossi = (15 / pv_mev) ** 2 / SCATTERING_LENGTH_MM
    columns = {
        ENERGY: energy_mev,
        SCATTERING: rossi * (0.5244 + 0.2320 * np.log10(pv_mev)),
        SCATTERING_ONSET: rossi * (0.1975 - 0.0098 * np.log10(pv_mev)) / np.log(10),
        STRAGGLING: physics.straggling_mm(energy_mev),
        # Running totals, so that one random number picks the kind.
        ELASTIC: elastic,
        ON_HYDROGEN: elastic + on_hydrogen,
        ANY_NUCLEAR: elastic + on_hydrogen + inelastic,
        FAST_ODDS: 2 * fast_share / (FAST_FROM_SHARE + 1 - SEPARATION_MEV / above_mev),
        FORWARDNESS: forwardness,
    }
    # Scoring what reactions leave on the spot by its expectation keeps single events from making noise.
    local_mev_mm = inelastic * local_share * energy_mev + elastic * ELASTIC_RECOIL_MEV
    deposit_mev = energy_mev + cumulative_trapezoid(local_mev_mm, range_mm, initial=0)
    return np.column_stack([columns[n] for n in range(len(columns))]).astype(np.float32), deposit_mev


# DEPOSIT_MEV is what a proton with that range would leave along its whole path.
RANGE_TABLE, DEPOSIT_MEV = _tabulate()

# Scattering power over stopping power, relative to water: lung, fat, water, muscle, bone, titanium and steel.
RATIOS_PER_UNIT = 64
SCATTERING_RATIOS = np.interp(
    np.arange(6 * RATIOS_PER_UNIT) / RATIOS_PER_UNIT,
    (0.85, 0.94, 1.0, 1.06, 1.16, 1.3, 1.7, 3.2, 5.6),
    (0.98, 0.85, 1.0, 0.97, 1.0, 1.19, 1.5, 3.1, 3.7),
)

GAUSSIAN_BITS = 12
GAUSSIANS = ndtri((np.arange(2**GAUSSIAN_BITS) + 0.5) / 2**GAUSSIAN_BITS).astype(np.float32)
