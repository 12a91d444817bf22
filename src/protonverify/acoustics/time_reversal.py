"""Iterative time reversal: re-emit the unexplained RF, reversed in time, and add the result."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import fft

from protonverify.acoustics.probe import Probe
from protonverify.acoustics.solver import BACKGROUND_SPEED_M_S, WaveOperator
from protonverify.acoustics.tissue import Medium
from protonverify.core.errors import InputError
from protonverify.core.grid import Array
from protonverify.core.operators import conjugate_gradient_steps, squared_norm
from protonverify.core.progress import track
from protonverify.core.sampling import as_floats

USUAL_ITERATIONS = 4
MAX_ITERATIONS = 10
CONVERGED_RESIDUAL = 0.1  # the paper's rule
NOISE_FLOOR_MARGIN = 1.2
EQUALISED_UP_TO_HZ = 200e3
TISSUE_EDGES_FROM_HZ = 50e3
NOISE_ONLY_ABOVE_HZ = 1.5e6
LISTENING_DEPTHS = 1.1  # later echoes add little but what comes from outside the box
FADED_SHARE = 0.1
NEAR_FIELD_MM = 25.0


@dataclass(frozen=True, eq=False)
class Reversal:
    pressure_pa: Array
    residuals: list[float]  # after each iteration, as a share of the equalised RF's norm


class TimeReversal:
    """The wave operator, weighted on both sides so that a few iterations suffice.

    The pass band weakens the low frequencies that carry the dose sixteen-fold, so it is divided out of
    the RF, up to a roll-off. Pressure is scaled by the root of stiffness, which makes the adjoint the
    physical time-reversed field, and is held back near the array, where grazing waves would dominate.
    """

    def __init__(self, medium: Medium, probe: Probe) -> None:
        depth_mm = probe.pitch_mm * np.arange(probe.box_shape[0])[:, None, None]
        listening_s = LISTENING_DEPTHS * depth_mm.max() / 1000 / BACKGROUND_SPEED_M_S
        self._samples = min(probe.samples, round(listening_s * probe.sampling_rate_hz))
        self._waves = WaveOperator(medium, replace(probe, samples=self._samples))

        frequency_hz = np.arange(self._samples) * probe.sampling_rate_hz / (2 * self._samples)
        weights = np.exp(-((frequency_hz / EQUALISED_UP_TO_HZ) ** 2)) / np.maximum(
            probe.gain(frequency_hz), 0.01
        )
        cosines = fft.dct(np.eye(self._samples), norm="ortho")
        # Re-emitting a record that ends abruptly would ring at the grid's highest frequency.
        fade = np.sin(np.pi / 2 * np.minimum(np.linspace(1, 0, self._samples) / FADED_SHARE, 1)) ** 2
        self._equaliser = as_floats((fade[:, None] * cosines * weights)[:, weights > 1e-3 * weights.max()])
        self._first_edge_term = int(np.searchsorted(frequency_hz, TISSUE_EDGES_FROM_HZ))
        self._noise_band = as_floats(cosines[:, frequency_hz > NOISE_ONLY_ABOVE_HZ])

        root_stiffness = medium.map_of("sound_speed_m_s") * np.sqrt(medium.map_of("density_kg_m3"))
        self._scale = as_floats(
            root_stiffness / root_stiffness.mean() * np.minimum(0.2 + depth_mm / NEAR_FIELD_MM, 1)
        )

    def _equalise(self, rf: Array) -> Array:
        return as_floats(rf[:, : self._samples]) @ self._equaliser

    def _noise_energy(self, rf: Array, terms: slice = slice(None)) -> float:
        """What white noise adds to the equalised RF's energy, judged from frequencies that hold no signal."""
        variance = np.mean((rf[:, : self._samples] @ self._noise_band) ** 2)
        return float(variance * len(rf) * squared_norm(self._equaliser[:, terms]))

    def forward(self, scaled_pressure: Array) -> Array:
        return self._equalise(self._waves.forward(self._scale * scaled_pressure))

    def adjoint(self, spectrum: Array) -> Array:
        return self._scale * self._waves.adjoint(spectrum @ self._equaliser.T)

    def reverse(self, rf_pa: Array, iterations: int) -> Reversal:
        """Steps are those of conjugate gradients; with a fixed step the residual diverges.

        It stops early once the residual is under 10% or has reached the noise.
        """
        residual = self._equalise(rf_pa)
        energy, noise = squared_norm(residual), self._noise_energy(rf_pa)
        if energy <= 2 * noise:
            raise InputError(
                "The RF holds no signal above its noise. Check that the beam was on and the probe coupled."
            )
        estimate, residuals = np.zeros_like(self._scale), []
        steps = conjugate_gradient_steps(self, estimate, residual)
        for _ in track("Time reversal", range(iterations)):
            left = next(steps)
            residuals.append(float(np.sqrt(left / energy)))
            if left <= max(CONVERGED_RESIDUAL**2 * energy, NOISE_FLOOR_MARGIN * noise):
                break
        return Reversal(self._scale * estimate, residuals)

    def fit(self, source_pa: Array, rf_pa: Array) -> tuple[float, float]:
        """The factor on a source that fits the RF best, and the two signals' correlation at high frequencies.

        Low frequencies fit in almost any anatomy. The high ones come from the edges of tissues, and fit only
        if those are where the CT and the probe's pose say.
        """
        predicted, recorded = self._equalise(self._waves.forward(source_pa)), self._equalise(rf_pa)
        products = (predicted * recorded).sum(axis=0, dtype=float)
        factor = max(products.sum() / max(squared_norm(predicted), 1e-30), 0)
        edges = slice(self._first_edge_term, None)
        signal = squared_norm(recorded[:, edges]) - self._noise_energy(rf_pa, edges)
        norms = np.sqrt(max(signal * squared_norm(predicted[:, edges]), 0))
        return float(factor), min(float(products[edges].sum() / norms), 1) if norms else 0.0
