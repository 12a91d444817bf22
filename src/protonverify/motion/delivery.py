"""When each spot is delivered, and in which breathing phase."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from protonverify.core.errors import InputError, require_between
from protonverify.core.grid import Array
from protonverify.core.plan import Beam, Plan

MATCH_MM = 3.0
MATCH_MEV = 0.3
MISMATCH_PERCENT = 2.0  # of a beam's meterset


def with_spots(beam: Beam, spots: Array, meterset: Array | None = None) -> Beam:
    """`spots` indexes the beam's, and may repeat some."""
    shifter = beam.range_shifter
    return replace(
        beam,
        energy_mev=beam.energy_mev[spots],
        position_mm=beam.position_mm[spots],
        meterset=beam.meterset[spots] if meterset is None else meterset,
        range_shifter=shifter
        and replace(shifter, water_mm=shifter.water_mm[spots], distance_mm=shifter.distance_mm[spots]),
    )


def layers_of(beam: Beam) -> list[Array]:
    """The spots of each energy layer, in the plan's order."""
    return np.split(np.arange(len(beam.energy_mev)), np.flatnonzero(np.diff(beam.energy_mev)) + 1)


@dataclass(frozen=True, eq=False)
class TimedBeam:
    beam: Beam  # a planned spot that comes in several pulses appears once for each
    times_s: Array

    @classmethod
    def logged(cls, beam: Beam, pulses: Array, times_s: Array, weights: Array | None = None) -> TimedBeam:
        """`pulses` are rows of MeV, x and y. Each planned spot is shared among those that hit it.

        The weights may be in any unit that is proportional to the meterset.
        """
        scale = np.array([MATCH_MEV, MATCH_MM, MATCH_MM])
        spots = np.column_stack([beam.energy_mev, beam.position_mm]) / scale
        # A plan may list a spot again for each painting.
        places, first, place_of_spot = np.unique(spots, axis=0, return_index=True, return_inverse=True)
        planned = np.bincount(place_of_spot.ravel(), beam.meterset)
        distance, place = KDTree(places).query(pulses / scale)
        shares = np.ones(len(times_s)) if weights is None else weights
        hit = (distance <= 1) & (shares > 0)
        found = np.bincount(place[hit], shares[hit], len(places))
        missed, total = found == 0, planned.sum()
        faults = {
            "lies where the plan has no spot": shares[~hit].sum() / shares.sum(),
            "is missing": planned[missed].sum() / total,
        }
        if weights is not None and hit.any():
            # The weights of small spots scatter, so only what exceeds a fifth of a spot counts.
            excess = np.abs(found / found.sum() * total - planned) - planned / 5
            faults["is shared out otherwise than in the plan"] = excess.clip(0).sum() / total
        for fault, share in faults.items():
            if 100 * share > MISMATCH_PERCENT:
                raise InputError(
                    f"In the log, {100 * share:.0f}% of beam '{beam.name}' {fault}. "
                    "Give the log of one whole fraction of this plan."
                )
        # A skipped spot goes with the nearest pulse.
        nearest = KDTree(pulses / scale).query(places[missed])[1]
        place, times_s = np.r_[place[hit], np.flatnonzero(missed)], np.r_[times_s[hit], times_s[nearest]]
        shares = np.r_[shares[hit] / found[place[: hit.sum()]], np.ones(missed.sum())]
        return cls(with_spots(beam, first[place], planned[place] * shares), times_s)


@dataclass(frozen=True, eq=False)
class Delivery:
    beams: tuple[TimedBeam, ...]
    source: str
    fraction: int | None = None

    @property
    def times_s(self) -> Array:
        """Of all beams' pulses, from the first."""
        times_s = np.concatenate([one.times_s for one in self.beams])
        return times_s - times_s.min()

    @property
    def meterset(self) -> Array:
        return np.concatenate([one.beam.meterset for one in self.beams])

    def sub_plan(self, plan: Plan, chosen: Array) -> Plan:
        """`chosen` has a truth value for each of `times_s`."""
        parts = np.split(chosen, np.cumsum([len(one.times_s) for one in self.beams])[:-1])
        beams = zip(self.beams, parts, strict=True)
        return replace(plan, beams=tuple(with_spots(one.beam, part) for one, part in beams if part.any()))


@dataclass(frozen=True)
class DeliveryModel:
    """For want of a log: the plan's spots in their order, at a steady current."""

    protons_per_s: float
    spot_switch_s: float
    layer_switch_s: float
    beam_switch_s: float
    paintings: int  # of each layer before the next
    breath_s: float  # for want of a trace

    def __post_init__(self) -> None:
        require_between("protons_per_s", self.protons_per_s, 1e6, 1e14)
        for name in ("spot_switch_s", "layer_switch_s", "beam_switch_s"):
            require_between(name, getattr(self, name), 0, 3600)
        require_between("paintings", self.paintings, 1, 100)
        require_between("breath_s", self.breath_s, 1, 60)

    def deliver(self, plan: Plan, protons: list[Array]) -> Delivery:
        """`protons` are those of each beam's spots."""
        beams, start_s = [], 0.0
        for beam, counts in zip(plan.beams, protons, strict=True):
            spots = np.concatenate([np.tile(layer, self.paintings) for layer in layers_of(beam)])
            on_s = counts[spots] / self.paintings / self.protons_per_s
            pauses_s = np.where(np.diff(beam.energy_mev[spots]), self.layer_switch_s, self.spot_switch_s)
            ends_s = start_s + np.cumsum(on_s + np.r_[0, pauses_s])
            painted = with_spots(beam, spots, beam.meterset[spots] / self.paintings)
            beams.append(TimedBeam(painted, ends_s - on_s / 2))
            start_s = ends_s[-1] + self.beam_switch_s
        source = (
            f"a model: {self.protons_per_s:g} protons/s, {1000 * self.spot_switch_s:g} ms between spots, "
            f"{self.layer_switch_s:g} s between layers, {self.beam_switch_s:g} s between beams, "
            f"{self.paintings} painting{'s' * (self.paintings > 1)}"
        )
        return Delivery(tuple(beams), source)


@dataclass(frozen=True, eq=False)
class Breaths:
    """The count of breaths against time. It is whole at each inhale peak."""

    times_s: Array
    cycles: Array
    source: str
    warnings: tuple[str, ...] = ()

    @classmethod
    def regular(cls, breath_s: float, duration_s: float) -> Breaths:
        times_s = np.array([0, duration_s + breath_s])
        return cls(times_s, times_s / breath_s, f"a regular cycle of {breath_s:g} s, starting at inhale")

    def phases_at(self, times_s: Array) -> Array:
        """After the end, the recorded whole breaths come again."""
        last_s = self.times_s[-1]
        same_phase_s = np.interp(self.cycles[-1] - np.floor(np.ptp(self.cycles)), self.cycles, self.times_s)
        repeated_s = same_phase_s + (times_s - last_s) % (last_s - same_phase_s)
        return np.interp(np.where(times_s > last_s, repeated_s, times_s), self.times_s, self.cycles) % 1
