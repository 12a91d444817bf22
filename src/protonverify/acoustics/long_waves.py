"""The RF below 200 kHz, which carries the dose, and its model on voxels twice as wide.

That model is forty times cheaper than the full one, and errs less than tissue properties are known.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft
from scipy.ndimage import gaussian_filter1d

from protonverify.acoustics.probe import Footprint, Pose, Probe
from protonverify.acoustics.solver import BACKGROUND_SPEED_M_S, LONG_WAVES, WaveOperator
from protonverify.acoustics.tissue import Medium, Tissue
from protonverify.core.grid import Array
from protonverify.core.operators import squared_norm
from protonverify.core.sampling import as_floats
from protonverify.core.volume import Volume

HIGHEST_HZ = 210e3
STRESSED_HZ = 160e3
SIGNAL_RATE_HZ = 2.5e6
GAIN_FLOOR = 0.01  # no probe's response is known well enough to divide out less
LISTENING_DEPTHS = 1.1  # later echoes add little but what comes from outside the box
FADED_SHARE = 0.1
NOISE_ONLY_SHARE = 0.4  # of the frequencies, at the top
NO_SIGNAL = "The RF holds no signal above its noise. Check that the beam was on and the probe coupled."


class Listener:
    """Turns RF into signals [patch of elements, time], with the probe's pass band divided out."""

    def __init__(self, probe: Probe) -> None:
        listening_s = LISTENING_DEPTHS * probe.box_shape[0] * probe.voxel_mm / 1000 / BACKGROUND_SPEED_M_S
        samples = min(probe.samples, round(listening_s * probe.sampling_rate_hz))
        pitch_mm = max(probe.pitch_mm, 2 * probe.voxel_mm)
        self.heard_with = probe
        self.probe = replace(
            probe,
            elements=tuple(int(count * probe.pitch_mm / pitch_mm + 1e-6) for count in probe.elements),
            pitch_mm=pitch_mm,
            samples=samples,
            box_shape=tuple(count // 2 for count in probe.box_shape),
            voxel_mm=2 * probe.voxel_mm,
        )
        overlaps = (
            np.clip(
                ((pitch_mm + probe.pitch_mm) / 2 - np.abs(patches[:, None] - elements)) / probe.pitch_mm, 0, 1
            )
            for patches, elements in zip(self.probe.offsets_mm, probe.offsets_mm, strict=True)
        )
        self._patches = Footprint((), *(as_floats(one / one.sum(axis=1, keepdims=True)) for one in overlaps))

        duration_s = samples / probe.sampling_rate_hz
        self.times_s = np.arange(0, duration_s, 1 / SIGNAL_RATE_HZ)
        frequency_hz = np.arange(samples) / (2 * duration_s)
        self.frequency_hz = frequency_hz[frequency_hz < 1.5 * HIGHEST_HZ]
        weights = np.exp(-((self.frequency_hz / HIGHEST_HZ) ** 4))
        weights /= np.maximum(probe.gain(self.frequency_hz), GAIN_FLOOR)
        cosines = fft.dct(np.eye(samples), norm="ortho")
        self._noise_band = as_floats(cosines[:, -int(NOISE_ONLY_SHARE * samples) :])
        self._cosines = fft.dct(np.eye(len(self.times_s)), norm="ortho")[:, : len(weights)]
        # Re-emitting a record that ends abruptly would ring at the grid's highest frequency.
        fade = np.sin(np.pi / 2 * np.minimum(np.linspace(1, 0, samples) / FADED_SHARE, 1)) ** 2
        self.to_signals = as_floats(fade[:, None] * cosines[:, : len(weights)] * weights @ self._cosines.T)

    def binned(self, rf: Array) -> Array:
        """What the patches, as elements of `probe`, would have recorded."""
        return self._patches.forward(as_floats(rf[:, : self.probe.samples]))

    def weighting(self, weights: Array) -> Array:
        """The [time, frequency] matrix that gives the signals' weighted spectra."""
        return as_floats((self._cosines * weights)[:, weights > 1e-2 * weights.max()])

    def stressing(self, power: float) -> Array:
        """A weighting for short waves, whose tissue edges show what the array cannot face."""
        weights = (self.frequency_hz + 10e3) ** power * np.exp(-((self.frequency_hz / STRESSED_HZ) ** 2))
        return self.weighting(weights / weights.max())

    def noise_energies(self, binned: Array, weighting: Array) -> Array:
        """[..., frequency]: what white noise adds to the spectra's energy, judged from where no signal is."""
        variance = np.square(binned @ self._noise_band).mean(axis=-1).sum(axis=-1, dtype=float)
        return variance[..., None] * np.square(self.to_signals @ weighting).sum(axis=0)

    def hears(self, binned: Array) -> bool:
        """Whether there is more signal than noise."""
        flat = self.weighting(np.ones_like(self.frequency_hz))
        return squared_norm(binned @ self.to_signals @ flat) > 2 * self.noise_energies(binned, flat).sum()


class Smoothing:
    """A Gaussian filter that is its own transpose, and takes no longer for being wide."""

    def __init__(self, shape: tuple[int, ...], sigma_voxels: ArrayLike) -> None:
        pairs = zip(shape, np.ravel(sigma_voxels), strict=True)
        self._matrices = [gaussian_filter1d(np.eye(count, dtype=np.float32), sigma) for count, sigma in pairs]
        self.noise_gain = float(np.prod([np.linalg.norm(one[len(one) // 2]) for one in self._matrices]))

    def __call__(self, values: Array) -> Array:
        deeper, down, along = self._matrices
        return (deeper @ (down @ values @ along).reshape(len(values), -1)).reshape(values.shape)


class LongWaves:
    """forward: pressure [k, j, i] on the averaged medium's grid -> signals."""

    def __init__(self, medium: Medium, listener: Listener, probe: Probe | None = None) -> None:
        """`probe` is the listener's with another box."""
        self.medium, self.listener = medium, listener
        # So small a grid is no faster on several threads.
        self._waves = WaveOperator(medium, probe or listener.probe, LONG_WAVES, threaded=False)

    @classmethod
    def in_ct(
        cls,
        ct: Volume,
        listener: Listener,
        pose: Pose,
        tissues: tuple[Tissue, ...],
        surroundings: bool = False,
    ) -> "LongWaves":
        fine, coarse = (
            one.with_surroundings if surroundings else one for one in (listener.heard_with, listener.probe)
        )
        return cls(Medium.from_ct(ct, fine.box(pose), tissues).averaged(coarse.box(pose)), listener, coarse)

    def forward(self, pressure_pa: Array) -> Array:
        return self._waves.forward(pressure_pa) @ self.listener.to_signals

    def of_continued(self, dose_gy: Array) -> Array:
        """The signals of a dose in the probe's own box, which goes on unchanged into these surroundings."""
        margin = (self.medium.grid.shape[2] - dose_gy.shape[2]) // 2
        return self.forward(
            self.medium.wave_source_pa(np.pad(dose_gy, ((0, 0), (0, 0), (margin, margin)), "edge"))
        )

    def adjoint(self, signals: Array) -> Array:
        return self._waves.adjoint(signals @ self.listener.to_signals.T)
