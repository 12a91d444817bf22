"""What the dose engine must know about the accelerator and the CT scanner."""

from dataclasses import dataclass

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.grid import Array
from protonverify.core.volume import Volume
from protonverify.dose.physics import stopping_power_mev_mm


@dataclass(frozen=True, eq=False)
class BeamModel:
    """Columns against nominal energy, interpolated linearly."""

    name: str
    source_distance_mm: tuple[float, float]
    nominal_mev: Array
    mean_mev: Array
    spread_mev: Array
    protons_per_mu: Array
    sigma_x_mm: Array  # in air at the isocentre
    sigma_y_mm: Array

    def at(self, nominal_mev: Array, column: Array) -> Array:
        low, high = self.nominal_mev[[0, -1]]
        if nominal_mev.min() < low or nominal_mev.max() > high:
            raise InputError(
                f"Energies from {nominal_mev.min():g} to {nominal_mev.max():g} MeV are needed, "
                f"but the beam model '{self.name}' covers {low:g} to {high:g} MeV."
            )
        return np.interp(nominal_mev, self.nominal_mev, column)


def _generic_beam_model() -> BeamModel:
    """An idealised cyclotron line. It reaches down to 20 MeV, so shallow targets need no range shifter."""
    energy = np.arange(20.0, 251.0, 5.0)
    sigma_mm = np.minimum(1.6 + 300 / energy, 7.0)
    # A monitor unit is a fixed charge in a thin chamber, so it holds fewer protons where each ionises more.
    protons_per_mu = 1e8 * stopping_power_mev_mm(np.array(150.0)) / stopping_power_mev_mm(energy)
    spread_mev = np.maximum(0.007 * energy, 0.7)
    return BeamModel(
        "PV-GENERIC", (2000.0, 2500.0), energy, energy, spread_mev, protons_per_mu, sigma_mm, sigma_mm
    )


@dataclass(frozen=True)
class Calibration:
    """Stopping power relative to water against CT number, piecewise linear and level beyond its ends."""

    hu: tuple[float, ...]
    relative_stopping_power: tuple[float, ...]

    def stopping_power(self, ct: Volume) -> Volume:
        return ct.with_values(np.interp(ct.values, self.hu, self.relative_stopping_power).astype(np.float32))


GENERIC_BEAM_MODEL = _generic_beam_model()
# Air, lung, fat, water, muscle and liver, spongy and cortical bone, and metal at the scale's end.
GENERIC_CALIBRATION = Calibration(
    (-1000, -200, -100, 0, 60, 200, 1500, 3071), (0.001, 0.82, 0.95, 1.0, 1.06, 1.11, 1.70, 2.45)
)
