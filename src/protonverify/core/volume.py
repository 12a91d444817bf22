"""Values on a grid: images, doses and breathing series."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.grid import Array, Grid
from protonverify.core.patient import Patient

AIR_HU = -1000.0
PROTON_RBE = 1.1
EXHALE_PHASE = 0.5


@dataclass(frozen=True, eq=False)
class Volume:
    values: Array  # [k, j, i]
    grid: Grid
    patient: Patient = field(default_factory=Patient)

    def __post_init__(self) -> None:
        if self.values.shape != self.grid.shape:
            raise ValueError(f"Values of shape {self.values.shape} do not fit a grid of {self.grid.shape}.")

    def with_values(self, values: Array) -> Self:
        return replace(self, values=values)

    def shifted(self, offset_mm: Array) -> Self:
        return replace(self, grid=self.grid.shifted(offset_mm))


@dataclass(frozen=True)
class DoseKind:
    """What a dose's numbers mean. None is for files that do not say."""

    weighting: Literal["physical", "rbe"] | None = None
    period: Literal["fraction", "course"] | None = None
    scale: Literal["gy", "relative"] | None = None

    @property
    def unit(self) -> str:
        return "relative" if self.scale == "relative" else "Gy (RBE)" if self.weighting == "rbe" else "Gy"

    def require_like(self, other: DoseKind) -> None:
        for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True):
            if mine and theirs and mine != theirs:
                raise InputError(
                    f"These doses are of unlike kinds: one is '{mine}' and the other '{theirs}'. "
                    "Calculate both alike, or compare their shapes with --normalise."
                )


@dataclass(frozen=True)
class DoseOrigin:
    """The plan that a dose is of. Files that do not say leave it empty."""

    plan_uid: str = ""
    beams: tuple[int, ...] = ()  # their numbers, if it is of some only
    altered: bool = False  # the beams were changed, so it is no dose of that plan


@dataclass(frozen=True, eq=False)
class Dose(Volume):
    kind: DoseKind = field(default_factory=DoseKind)
    measured: Grid | None = None  # where set, the dose is unknown, not zero, outside this box
    noise_percent: float = 0.0  # one standard deviation of a Monte Carlo dose, where that is high
    origin: DoseOrigin = DoseOrigin()

    def physical(self) -> Dose:
        """Absorbed dose. One of unstated weighting is RBE-weighted, as planning systems export it."""
        if self.kind.weighting == "physical":
            return self
        return replace(self, values=self.values / PROTON_RBE, kind=replace(self.kind, weighting="physical"))


def nearest_phase_index(phases: tuple[float, ...], phase: float) -> int:
    return int(np.argmin(np.abs((np.array(phases) - phase + 0.5) % 1 - 0.5)))


def phase_name(phase: float) -> str:
    return f"phase_{round(100 * phase):02d}"


@dataclass(frozen=True, eq=False)
class PhaseSeries:
    """Volumes on one grid through a breathing cycle. Phase 0 is full inhale, and 0.5 is exhale."""

    volumes: tuple[Volume, ...]
    phases: tuple[float, ...]

    def __post_init__(self) -> None:
        if not all(volume.grid.matches(self.grid) for volume in self.volumes):
            raise InputError("The phases of the series lie on different grids. Resample them to one.")
        if len(set(self.names)) != len(self.volumes) or not all(0 <= phase < 1 for phase in self.phases):
            raise InputError(
                f"The series holds {', '.join(self.names)}; expected distinct phases from 00 to 99."
            )

    @classmethod
    def evenly_spaced(cls, volumes: list[Volume]) -> PhaseSeries:
        """A single volume is the exhale phase."""
        count = len(volumes)
        return cls(tuple(volumes), tuple(n / count for n in range(count)) if count > 1 else (EXHALE_PHASE,))

    @property
    def grid(self) -> Grid:
        return self.volumes[0].grid

    @property
    def names(self) -> list[str]:
        return list(map(phase_name, self.phases))

    def nearest_index(self, phase: float) -> int:
        return nearest_phase_index(self.phases, phase)

    def nearest(self, phase: float) -> Volume:
        return self.volumes[self.nearest_index(phase)]

    def mapped(self, change: Callable[[Volume], Volume]) -> PhaseSeries:
        return replace(self, volumes=tuple(map(change, self.volumes)))

    def average(self) -> Volume:
        total = sum((volume.values for volume in self.volumes), np.zeros(self.grid.shape, np.float32))
        return self.volumes[0].with_values(total / len(self.volumes))

    def with_average(self) -> dict[str, Volume]:
        return {**dict(zip(self.names, self.volumes, strict=True)), "average": self.average()}


def cyclic_neighbours(known_phases: Array, phases: Array) -> tuple[Array, Array, Array]:
    """For each phase: the known phase before it, the one after, and the latter's linear weight."""
    before = (np.searchsorted(known_phases, phases % 1, side="right") - 1) % len(known_phases)
    after = (before + 1) % len(known_phases)
    gap = (known_phases[after] - known_phases[before]) % 1
    weight = np.divide((phases - known_phases[before]) % 1, gap, out=np.zeros(len(phases)), where=gap > 0)
    return before, after, weight
