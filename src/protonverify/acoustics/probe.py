"""The matrix array, its pose, and what it records."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from protonverify.core.errors import InputError, require_between
from protonverify.core.grid import Array, Grid, Vector, vector
from protonverify.core.patient import Patient


@dataclass(frozen=True)
class Probe:
    """A square array of point elements, one to a voxel, centred on the first plane of the imaged box."""

    elements_across: int = 64
    pitch_mm: float = 1.25
    centre_frequency_hz: float = 500e3
    bandwidth_percent: float = 100.0
    sampling_rate_hz: float = 5e6
    samples: int = 744  # until sound in fat has crossed the box's diagonal
    box_shape: tuple[int, ...] = (112, 96, 96)

    @property
    def times_s(self) -> Array:
        return np.arange(self.samples) / self.sampling_rate_hz

    def gain(self, frequency_hz: Array) -> Array:
        """The Gaussian pass band; the bandwidth is its full width at half maximum."""
        width_hz = self.centre_frequency_hz * self.bandwidth_percent / 100
        return 0.5 ** ((2 * (frequency_hz - self.centre_frequency_hz) / width_hz) ** 2)

    @property
    def element_indices(self) -> tuple[Array, Array]:
        """The j and i of each element in the box, row by row."""
        rows, columns = np.indices((self.elements_across,) * 2).reshape(2, -1)
        first_row, first_column = ((count - self.elements_across) // 2 for count in self.box_shape[1:])
        return rows + first_row, columns + first_column

    def box(self, pose: Pose) -> Grid:
        depth_mm = (self.box_shape[0] - 1) * self.pitch_mm
        axes = np.array([pose.row_direction, np.cross(pose.normal, pose.row_direction), pose.normal])
        return Grid.centred(
            self.box_shape, self.pitch_mm, pose.centre_mm + depth_mm / 2 * np.array(pose.normal), axes
        )

    def element_positions_mm(self, pose: Pose) -> Array:
        rows, columns = self.element_indices
        return self.box(pose).to_patient(np.column_stack([columns, rows, np.zeros_like(rows)]))


@dataclass(frozen=True)
class Pose:
    centre_mm: Vector
    normal: Vector  # into the patient
    row_direction: Vector = (1.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        axes = np.array([self.normal, self.row_direction])
        if not np.allclose(axes @ axes.T, np.eye(2), atol=1e-3):
            raise InputError("The probe's normal and row direction must be unit vectors at right angles.")

    @classmethod
    def transperineal(cls, aim_mm: ArrayLike, tilt_deg: float = 30.0, distance_mm: float = 70.0) -> Pose:
        """Below and behind the aim, looking up and forward so as to pass behind the pubic arch."""
        require_between("The probe's tilt in degrees", tilt_deg, 0, 60)
        tilt = np.radians(tilt_deg)
        normal = np.array([0, -np.sin(tilt), np.cos(tilt)])
        return cls(vector(np.asarray(aim_mm) - distance_mm * normal), vector(normal))


@dataclass(frozen=True, eq=False)
class Recording:
    rf: Array  # [element, sample]; time zero is the proton pulse
    probe: Probe
    pose: Pose
    sensitivity_per_pa: float | None = None  # RF units per pascal; without it dose is only relative
    patient: Patient = Patient()  # noqa: RUF009 (frozen)

    def __post_init__(self) -> None:
        if not (np.isfinite(self.rf).all() and self.rf.any()):
            raise InputError("The RF is all zeros, or holds NaN or infinite values.")
        if self.sensitivity_per_pa is not None and not 0 < self.sensitivity_per_pa < np.inf:
            raise InputError(
                f"The probe's sensitivity is {self.sensitivity_per_pa}; expected a positive number."
            )


def add_noise(rf: Array, snr_db: float, rng: np.random.Generator) -> Array:
    """White noise; the SNR is the ratio of the RMS of the band-passed RF to that of the noise."""
    noise_rms = np.sqrt(np.mean(rf**2)) * 10 ** (-snr_db / 20)
    return rf + np.float32(noise_rms) * rng.standard_normal(rf.shape, np.float32)
