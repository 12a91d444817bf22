"""The dose of one fraction as it met the breathing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.ndimage import gaussian_filter1d

from protonverify.cbct.phase import phases_from_trace
from protonverify.core.errors import InputError
from protonverify.core.grid import Array, Grid
from protonverify.core.progress import track
from protonverify.core.volume import Dose, nearest_phase_index, phase_name
from protonverify.io.tables import write_rows
from protonverify.io.traces import Trace
from protonverify.motion.anatomy import Anatomy
from protonverify.motion.delivery import Breaths, Delivery
from protonverify.workflows.variants import PlanCalculator

SAMPLE_S = 0.05
SMOOTHING_S = 0.3
DRIFT_S = 15.0
UPSIDE_DOWN_FROM = 0.62  # the median, between exhale and inhale; a breath rests at exhale


def breaths_in(trace: Trace, start_s: float = 0.0, inhale_low: bool = False) -> Breaths:
    """`start_s` is the time in the trace, from its first sample, of the first spot."""
    times_s, phases, warnings = trace.times_s, trace.values, []
    if not 0 <= start_s < times_s[-1]:
        raise InputError(f"Delivery is to start at {start_s:g} s in a trace of {times_s[-1]:.0f} s.")
    if not trace.is_phase:
        times_s = np.arange(0, times_s[-1], SAMPLE_S)
        depth = np.interp(times_s, trace.times_s, trace.values) * (-1 if inhale_low else 1)
        smooth, drift = (gaussian_filter1d(depth, width_s / SAMPLE_S) for width_s in (SMOOTHING_S, DRIFT_S))
        depth = smooth - drift
        phases = phases_from_trace(times_s, depth)
        exhale, median, inhale = np.percentile(depth, (10, 50, 90))
        if median - exhale > UPSIDE_DOWN_FROM * (inhale - exhale):
            warnings.append(
                "The breathing trace rests at what was taken as inhale, so it may be upside down. "
                "If so, every spot is in the wrong phase."
            )
    cycles = np.maximum.accumulate(np.unwrap(phases, period=1))
    if np.ptp(cycles) < 2:
        raise InputError("The breathing trace holds fewer than two breaths.")
    way = "" if trace.is_phase else f"; inhale is {'low' if inhale_low else 'high'}"
    source = (
        f"{trace.source}{way}; {np.ptp(cycles):.0f} breaths in {times_s[-1]:.0f} s; "
        f"the first spot is at {start_s:g} s"
    )
    return Breaths(times_s - start_s, cycles, source, tuple(warnings))


def _nearest(phases: tuple[float, ...], moments: Array) -> Array:
    return np.array([nearest_phase_index(phases, moment) for moment in moments])


def shares_of_cycle(phases: tuple[float, ...]) -> Array:
    return np.bincount(_nearest(phases, (np.arange(1200) + 0.5) / 1200), minlength=len(phases)) / 1200


@dataclass(frozen=True, eq=False)
class Timing:
    delivery: Delivery
    breaths: Breaths
    phases: tuple[float, ...]
    phase_of_pulse: Array  # an index into `phases`

    @classmethod
    def of(cls, delivery: Delivery, breaths: Breaths, phases: tuple[float, ...]) -> "Timing":
        return cls(delivery, breaths, phases, _nearest(phases, breaths.phases_at(delivery.times_s)))

    @property
    def warnings(self) -> list[str]:
        late = self.delivery.times_s > self.breaths.times_s[-1]
        percent = 100 * np.average(late, weights=self.delivery.meterset)
        ran_out = f"{percent:.0f}% of the meterset outlasts the breathing trace, whose breaths were repeated."
        return [*self.breaths.warnings, *[ran_out] * bool(late.any())]

    @property
    def record(self) -> dict[str, Any]:
        meterset = np.bincount(self.phase_of_pulse, self.delivery.meterset, len(self.phases))
        return {
            "spot_times": self.delivery.source,
            "breathing": self.breaths.source,
            "duration_s": float(self.delivery.times_s.max()),
            "meterset": dict(zip(map(phase_name, self.phases), meterset.tolist(), strict=True)),
        }

    def accumulate(self, calculator: PlanCalculator, anatomies: list[Anatomy], grid: Grid) -> list[Dose]:
        """For each anatomy: every phase's sub-plan on that phase, summed at exhale."""
        doses: list[list[tuple[str, Dose]]] = [[] for _ in anatomies]
        for n in track("Sub-plans", np.unique(self.phase_of_pulse).tolist()):
            part = calculator.of_part(self.delivery.sub_plan(calculator.plan, self.phase_of_pulse == n), n)
            name = phase_name(self.phases[n])
            for found, anatomy in zip(doses, anatomies, strict=True):
                found.append((name, part.dose_on(anatomy.images[name], grid)))
        return [anatomy.at_exhale(found) for found, anatomy in zip(doses, anatomies, strict=True)]

    def phase_mean(self, anatomy: Anatomy, doses: dict[str, Dose]) -> Dose:
        """From the whole plan's dose on each phase. Over many fractions the interplay averages to this."""
        names, shares = map(phase_name, self.phases), shares_of_cycle(self.phases).tolist()
        return anatomy.at_exhale(
            (name, replace(doses[name], values=doses[name].values * share))
            for name, share in zip(names, shares, strict=True)
        )

    def save(self, path: Path) -> None:
        """In the form that is read as a log."""
        spots = [
            (one.beam.number or one.beam.name, *row)
            for one in self.delivery.beams
            for row in np.column_stack(
                [one.beam.energy_mev, one.beam.position_mm, one.beam.meterset]
            ).tolist()
        ]
        rows = zip(spots, self.delivery.times_s.tolist(), self.phase_of_pulse, strict=True)
        write_rows(
            path,
            ("beam", "energy_mev", "x_mm", "y_mm", "meterset", "time_s", "phase_percent"),
            ((*spot, time_s, round(100 * self.phases[n])) for spot, time_s, n in rows),
        )
