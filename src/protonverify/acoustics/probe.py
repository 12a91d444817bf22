"""The matrix array, its pose, and what it records."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft

from protonverify.core.errors import InputError, require_between
from protonverify.core.grid import Array, Grid, Vector, vector
from protonverify.core.patient import Patient

AC_COUPLED_HZ = 100e3
SURROUNDINGS_WIDTH_MM = 240.0  # takes in both femoral heads
LARGEST_ARRAY_MM = 160.0
LOOK_AHEAD_S = 8e-6  # of the pass band, which shifts no phases
_SINC_LOBES = 4


@dataclass(frozen=True)
class Probe:
    """A flat array of point elements, centred on the first plane of the box that it images."""

    elements: tuple[int, ...] = (64, 64)  # rows and columns
    pitch_mm: float = 1.25
    centre_frequency_hz: float = 500e3
    bandwidth_percent: float = 100.0  # the full width at half maximum
    high_pass_hz: float = 0.0  # the corner of an AC-coupled probe
    pulse_s: float = 0.0  # the proton pulse's full width at half maximum
    sampling_rate_hz: float = 5e6
    samples: int = 744  # until sound in fat has crossed the box's diagonal
    box_shape: tuple[int, ...] = (112, 96, 96)
    voxel_mm: float = 1.25

    def __post_init__(self) -> None:
        if (len(self.elements), len(self.box_shape)) != (2, 3):
            raise InputError("A probe has two counts of elements, and its box three of voxels.")
        require_between("The probe's pitch in mm", self.pitch_mm, 0.2, 10)
        require_between("The centre frequency in kHz", self.centre_frequency_hz / 1e3, 20, 2000)
        require_between("The bandwidth in percent", self.bandwidth_percent, 20, np.inf)
        require_between("The high-pass corner in kHz", self.high_pass_hz / 1e3, 0, 500)
        require_between("The pulse length in microseconds", self.pulse_s * 1e6, 0, 20)
        require_between("The sampling rate in MHz", self.sampling_rate_hz / 1e6, 2, 50)
        require_between("The number of samples", self.samples, 16, 10_000)
        require_between("The number of voxels in the probe's box", math.prod(self.box_shape), 1, 2**25)
        require_between("The acoustic voxel size in mm", self.voxel_mm, 0.5, 5)
        for count, voxels in zip(self.elements, self.box_shape[1:], strict=True):
            require_between("The number of elements along a side", count, 4, 256)
            require_between("The array's width in mm", count * self.pitch_mm, 10, voxels * self.voxel_mm)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Probe:
        """Unless stated, box and duration are the paper's, with the box as wide as the array needs."""
        fields = _with_tuples(fields)
        rows_mm, columns_mm = np.multiply(
            fields.get("elements", cls.elements), fields.get("pitch_mm", cls.pitch_mm)
        )
        require_between("The array's width in mm", max(rows_mm, columns_mm), 10, LARGEST_ARRAY_MM)
        across = (
            max(16 * math.ceil(one / cls.voxel_mm / 16), cls.box_shape[1]) for one in (rows_mm, columns_mm)
        )
        samples = round(
            cls.samples * fields.get("sampling_rate_hz", cls.sampling_rate_hz) / cls.sampling_rate_hz
        )
        return cls(**{"box_shape": (cls.box_shape[0], *across), "samples": samples} | fields)

    @property
    def times_s(self) -> Array:
        return np.arange(self.samples) / self.sampling_rate_hz

    def gain(self, frequency_hz: Array) -> Array:
        """The Gaussian pass band and proton pulse, and a second-order high pass."""
        width_hz = self.centre_frequency_hz * self.bandwidth_percent / 100
        gain = 0.5 ** ((2 * (frequency_hz - self.centre_frequency_hz) / width_hz) ** 2)
        gain *= np.exp(-((np.pi * frequency_hz * self.pulse_s) ** 2) / np.log(16))
        if self.high_pass_hz:
            gain *= frequency_hz**2 / np.hypot(frequency_hz**2, self.high_pass_hz**2)
        return gain

    @property
    def unfiltered(self) -> Probe:
        """Its elements, recording the pressure itself for as long as `filtered` needs."""
        samples = self.samples + round(LOOK_AHEAD_S * self.sampling_rate_hz)
        return replace(self, bandwidth_percent=np.inf, high_pass_hz=0, pulse_s=0, samples=samples)

    def filtered(self, pressure_pa: Array) -> Array:
        # Pressure that starts from rest is even in time, so a cosine transform filters it without an edge.
        gain = self.gain(np.linspace(0, self.sampling_rate_hz / 2, pressure_pa.shape[-1])).astype(np.float32)
        return fft.idct(fft.dct(pressure_pa, type=1) * gain, type=1)[..., : self.samples].astype(np.float32)

    @property
    def with_surroundings(self) -> Probe:
        """With its box widened along the rows."""
        more = max(math.ceil((SURROUNDINGS_WIDTH_MM / self.voxel_mm - self.box_shape[2]) / 2), 0)
        return replace(self, box_shape=(*self.box_shape[:2], self.box_shape[2] + 2 * more))

    @property
    def offsets_mm(self) -> list[Array]:
        """Of the rows and of the columns, from the centre."""
        return [self.pitch_mm * (np.arange(count) - (count - 1) / 2) for count in self.elements]

    def footprint(self) -> Footprint:
        windows, weights = [], []
        for offsets_mm, voxels in zip(self.offsets_mm, self.box_shape[1:], strict=True):
            lanczos = interpolation(offsets_mm / self.voxel_mm + (voxels - 1) / 2, voxels)
            first, last = np.flatnonzero(lanczos.any(axis=0))[[0, -1]]
            windows.append(slice(first, last + 1))
            weights.append(lanczos[:, windows[-1]])
        return Footprint(tuple(windows), *weights)

    def box(self, pose: Pose) -> Grid:
        depth_mm = (self.box_shape[0] - 1) * self.voxel_mm
        centre_mm = pose.centre_mm + depth_mm / 2 * np.array(pose.normal)
        return Grid.centred(self.box_shape, self.voxel_mm, centre_mm, pose.axes)

    def element_positions_mm(self, pose: Pose) -> Array:
        """Row by row."""
        down_mm, along_mm = np.meshgrid(*self.offsets_mm, indexing="ij")
        return pose.centre_mm + np.column_stack([along_mm.ravel(), down_mm.ravel()]) @ pose.axes[:2]


@dataclass(frozen=True, eq=False)
class Footprint:
    """A separable map from points in a plane to others, such as from the voxels under an array to it."""

    window: tuple[slice, ...]  # of the plane
    down: Array
    along: Array

    def forward(self, traces: Array) -> Array:
        """[point, time] on both sides, with points row by row."""
        return _mapped(traces, self.down, self.along)

    def adjoint(self, traces: Array) -> Array:
        return _mapped(traces, self.down.T, self.along.T)


def interpolation(positions: Array, count: int) -> Array:
    """The [position, sample] weights of a windowed sinc, which unlike a straight line weakens no wave."""
    apart = np.clip(positions, 0, count - 1)[:, None] - np.arange(count)
    lanczos = np.round(np.sinc(apart) * np.sinc(np.clip(apart / _SINC_LOBES, -1, 1)), 6)
    return (lanczos / lanczos.sum(axis=1, keepdims=True)).astype(np.float32)


def _mapped(traces: Array, down: Array, along: Array) -> Array:
    rows = (down @ traces.reshape(down.shape[1], -1)).reshape(len(down), along.shape[1], -1)
    return (along @ rows).reshape(-1, traces.shape[-1])


@dataclass(frozen=True)
class Pose:
    centre_mm: Vector
    normal: Vector  # into the patient
    row_direction: Vector = (1.0, 0.0, 0.0)

    def __post_init__(self) -> None:
        axes = np.array([self.normal, self.row_direction])
        if not (np.allclose(axes @ axes.T, np.eye(2), atol=1e-3) and np.isfinite(self.centre_mm).all()):
            raise InputError("The probe's normal and row direction must be unit vectors at right angles.")

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Pose:
        return cls(**_with_tuples(fields))

    @classmethod
    def transperineal(cls, aim_mm: ArrayLike, tilt_deg: float = 30.0, distance_mm: float = 70.0) -> Pose:
        """Below and behind the aim, looking up and forward so as to pass behind the pubic arch."""
        require_between("The probe's tilt in degrees", tilt_deg, 0, 60)
        tilt = np.radians(tilt_deg)
        normal = np.array([0, -np.sin(tilt), np.cos(tilt)])
        return cls(vector(np.asarray(aim_mm) - distance_mm * normal), vector(normal))

    @property
    def axes(self) -> Array:
        return np.array([self.row_direction, np.cross(self.normal, self.row_direction), self.normal])

    def moved(self, shift_mm: ArrayLike = 0, turn_deg: ArrayLike = 0) -> Pose:
        """Turned about its centre by a rotation vector, and shifted; both in patient coordinates."""
        from scipy.spatial.transform import Rotation  # slow to load, for the panel

        along, _, normal = Rotation.from_rotvec(vector(turn_deg), degrees=True).apply(self.axes)
        return Pose(vector(np.add(self.centre_mm, shift_mm)), vector(normal), vector(along))

    def matches(self, other: Pose) -> bool:
        near = np.allclose(self.centre_mm, other.centre_mm, rtol=0, atol=0.05)
        return near and np.allclose(self.axes, other.axes, atol=1e-3)


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


@dataclass(frozen=True, eq=False)
class Recording:
    rf: Array  # [frame, element, sample]; time zero is the middle of the proton pulse
    probe: Probe
    pose: Pose
    sensitivity_per_pa: float | None = None  # RF units per pascal; without it dose is only relative
    patient: Patient = Patient()  # noqa: RUF009 (frozen)
    beams: tuple[int, ...] = ()  # each frame's number in the plan; none for one frame with all beams

    def __post_init__(self) -> None:
        expected = (max(len(self.beams), 1), math.prod(self.probe.elements), self.probe.samples)
        if self.rf.shape != expected or len(set(self.beams)) < len(self.beams):
            raise InputError(
                f"The RF has the shape {self.rf.shape}; expected {expected}: one frame for each of its "
                "distinct beams or for their sum, the probe's elements, and its samples."
            )
        if not np.isfinite(self.rf).all():
            raise InputError("The RF holds NaN or infinite values.")
        if self.sensitivity_per_pa is not None and not 0 < self.sensitivity_per_pa < np.inf:
            raise InputError(
                f"The probe's sensitivity is {self.sensitivity_per_pa}; expected a positive number."
            )

    @classmethod
    def described(cls, rf: Array, stated: dict[str, Any]) -> Recording:
        probe, pose = Probe.from_fields(stated["probe"]), Pose.from_fields(stated["pose"])
        return cls(
            rf, probe, pose, stated.get("sensitivity_per_pa"), beams=tuple(map(int, stated.get("beams", ())))
        )

    @property
    def summed(self) -> Recording:
        return replace(self, rf=self.rf.sum(axis=0, keepdims=True), beams=())


def description_of(recording: Recording) -> dict[str, Any]:
    """All but the samples and the patient, for JSON."""
    return {
        "probe": asdict(recording.probe),
        "pose": asdict(recording.pose),
        "sensitivity_per_pa": recording.sensitivity_per_pa,
        "beams": recording.beams,
    }


def add_noise(rf: Array, snr_db: float, rng: np.random.Generator) -> Array:
    """White noise; the SNR is the ratio of the RMS of the band-passed RF to that of the noise."""
    noise_rms = np.sqrt(np.mean(rf**2)) * 10 ** (-snr_db / 20)
    return rf + np.float32(noise_rms) * rng.standard_normal(rf.shape, np.float32)
