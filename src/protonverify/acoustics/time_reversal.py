"""Iterative time reversal: re-emit the unexplained RF, reversed in time, and add the result.

Steps are those of conjugate gradients; with a fixed step the residual diverges. It is run for a free
pressure, as in the paper, and for a smooth dose, which each tissue edge then helps to measure.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from protonverify.acoustics.alignment import Alignment
from protonverify.acoustics.long_waves import NO_SIGNAL, LongWaves, Smoothing
from protonverify.acoustics.refinement import refined, scale_and_share
from protonverify.core.errors import InputError
from protonverify.core.grid import Array, Grid
from protonverify.core.operators import conjugate_gradient_steps, squared_norm
from protonverify.core.progress import track
from protonverify.core.sampling import as_floats

MIN_ITERATIONS, MAX_ITERATIONS = 2, 10
CONVERGED_RESIDUAL = 0.1  # the paper's rule
NOISE_FLOOR_MARGIN = 1.2
NEAR_FIELD_MM = 25.0
TISSUE_EDGES_FROM_HZ = 50e3

DOSE_ITERATIONS = 7
ALIGNING_ITERATIONS = 3
DOSE_SMOOTHING_MM = (8.5, 7.0, 10.5)  # in array order
DOSE_REACH_MM = 45.0  # from the box's middle, across the beams


@dataclass(frozen=True, eq=False)
class _Weighted:
    """The waves between a symmetric filter on the unknown, with a gain after it, and a weighting."""

    waves: LongWaves
    smoothed: Callable[[Array], Array]
    gain: Array
    weighting: Array

    def forward(self, unknown: Array) -> Array:
        return self.waves.forward(self.gain * self.smoothed(unknown)) @ self.weighting

    def adjoint(self, spectra: Array) -> Array:
        return self.smoothed(self.gain * self.waves.adjoint(spectra @ self.weighting.T))


class TimeReversal:
    """Of one recording, binned by the waves' listener. Fit the dose first: that aligns the signals."""

    def __init__(self, waves: LongWaves, binned_pa: Array) -> None:
        self._waves, self._binned, listener = waves, binned_pa, waves.listener
        self._recorded = self._signals = binned_pa @ listener.to_signals
        self._flat = listener.weighting(np.ones_like(listener.frequency_hz))
        self._noise = listener.noise_energies(binned_pa, self._flat).sum()
        if not listener.hears(binned_pa):
            raise InputError(NO_SIGNAL)
        self.alignment = Alignment(listener)
        _, self._across_mm, self._deeper_mm = Grid.centred(
            listener.probe.box_shape, listener.probe.voxel_mm
        ).coordinates_mm()
        # Near the array grazing waves would dominate.
        self._held_back = np.minimum(0.2 + (self._deeper_mm - self._deeper_mm.min()) / NEAR_FIELD_MM, 1)

    def smooth_doses_gy(self) -> Array:
        """An early one, and the last."""
        listener, medium = self._waves.listener, self._waves.medium
        envelope = self._held_back * np.exp(
            -(self._across_mm**2 + self._deeper_mm**2) / (2 * DOSE_REACH_MM**2)
        )
        smoothing = Smoothing(medium.grid.shape, np.divide(DOSE_SMOOTHING_MM, listener.probe.voxel_mm))
        gain = as_floats(envelope * medium.pascal_per_gray)
        operator = _Weighted(self._waves, smoothing, gain, listener.stressing(2))
        unknown, recorded = np.zeros(medium.grid.shape, np.float32), self._signals @ operator.weighting
        residual, doses = recorded.copy(), []
        steps = conjugate_gradient_steps(operator, unknown, residual)
        for iteration in track("Fitting a smooth dose", range(DOSE_ITERATIONS)):
            next(steps)
            doses.append(envelope * operator.smoothed(unknown))
            if iteration < ALIGNING_ITERATIONS:
                predicted = recorded - residual
                self.alignment = self.alignment.improved(self._recorded, predicted, operator.weighting)
                self._signals = self.alignment.applied(self._recorded)
                recorded = self._signals @ operator.weighting
                residual[:] = recorded - predicted
        return as_floats([doses[ALIGNING_ITERATIONS - 1], doses[-1]])

    def pressure_pa(self, iterations: int) -> tuple[Array, list[float]]:
        """And the residual's share after each iteration. It stops early under 10%, or at the noise."""
        medium = self._waves.medium
        # Scaling by the root of stiffness makes the adjoint the physical time-reversed field.
        root_stiffness = medium.sound_speed_m_s * np.sqrt(medium.density_kg_m3)
        gain = as_floats(root_stiffness / root_stiffness.mean() * self._held_back)
        unknown, residual = np.zeros_like(gain), self._signals @ self._flat
        energy, shares = squared_norm(residual), []
        steps = conjugate_gradient_steps(
            _Weighted(self._waves, as_floats, gain, self._flat), unknown, residual
        )
        for _ in track("Time reversal", range(iterations)):
            left = next(steps)
            shares.append(float(np.sqrt(left / energy)))
            if left <= max(CONVERGED_RESIDUAL**2 * energy, NOISE_FLOOR_MARGIN * self._noise):
                break
        return gain * unknown, shares

    def refined(self, dose: Array, wide_waves: LongWaves, tissues_pa_gy: Array) -> tuple[Array, Array]:
        """The dose bent to fit the recording, and each tissue's factor on its Grueneisen value."""
        given = (dose, self._waves, wide_waves, tissues_pa_gy, self._recorded, self.alignment)
        dose, factors, self.alignment = refined(*given)
        self._signals = self.alignment.applied(self._recorded)
        return dose, factors

    def fit(self, dose: Array, wide_waves: LongWaves) -> tuple[float, float]:
        """The factor on a dose that fits the RF best, and the two signals' correlation at high frequencies.

        Low frequencies fit in almost any anatomy. The high ones come from the edges of tissues, and fit only
        if those are where the CT and the probe's pose say.
        """
        listener, signals = self._waves.listener, self._waves.forward(self._waves.medium.wave_source_pa(dose))
        beside, stress = wide_waves.of_continued(dose) - signals, listener.stressing(1)
        signals += scale_and_share(signals @ stress, beside @ stress, self._signals @ stress)[1] * beside
        factor = np.vdot(signals, self._signals) / max(squared_norm(signals), 1e-30)
        edges = listener.weighting(1.0 * (listener.frequency_hz > TISSUE_EDGES_FROM_HZ))
        predicted, recorded = signals @ edges, self._signals @ edges
        heard = squared_norm(recorded) - listener.noise_energies(self._binned, edges).sum()
        norms = np.sqrt(max(heard * squared_norm(predicted), 0))
        return max(float(factor), 0), min(float(np.vdot(predicted, recorded) / norms), 1) if norms else 0.0
