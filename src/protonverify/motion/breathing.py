"""Breathing as an exhale image and the fields that warp it to every other phase."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.grid import Array, Grid
from protonverify.core.sampling import blur, resample_averaging, smooth_noise
from protonverify.core.structures import lung_mask
from protonverify.core.volume import AIR_HU, EXHALE_PHASE, PhaseSeries, Volume, cyclic_neighbours
from protonverify.motion.field import Field
from protonverify.motion.registration import register_onto

_DWELL_AT_EXHALE = 2.6  # the power of the cosine: a breath rests longer at exhale than at inhale


def depth_at_phase(phase: Array) -> Array:
    """One at inhale and zero at exhale."""
    return np.abs(np.cos(np.pi * phase)) ** _DWELL_AT_EXHALE


def phase_at_depth(depth: float, inhaling: bool) -> float:
    phase = float(np.arccos(depth ** (1 / _DWELL_AT_EXHALE)) / np.pi)
    return (1 - phase) % 1 if inhaling else phase


def irregular_breathing(times_s: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """The phase, and the amplitude relative to the usual one. Each breath has its own length and depth."""
    usual_s = 60 / rng.uniform(13, 22)  # the paper's patients took 11 to 26 breaths a minute
    count = int(times_s[-1] / usual_s / 0.7) + 3
    peaks_s = np.cumsum(usual_s * np.clip(rng.normal(1, 0.12, count), 0.7, 1.4)) - usual_s * rng.uniform(
        1.4, 2.4
    )
    cycles = np.interp(times_s, peaks_s, np.arange(count))
    return cycles % 1, np.clip(rng.normal(1, 0.15, count), 0.6, 1.4)[np.rint(cycles).astype(int)]


@dataclass(frozen=True, eq=False)
class Breathing:
    exhale: Volume
    phases: tuple[float, ...]
    fields: tuple[Field, ...]

    @classmethod
    def registered(cls, series: PhaseSeries) -> Breathing:
        exhale = series.nearest(EXHALE_PHASE)
        return cls(exhale, series.phases, tuple(register_onto(series.volumes, exhale)))

    @classmethod
    def given(cls, series: PhaseSeries, fields: dict[float, Field]) -> Breathing:
        """From fields that link each phase to one common reference.

        Tools differ in which way these point, so the way is taken that brings the phases together.
        """
        inverses = {phase: field.inverse() for phase, field in fields.items()}
        grid = next(iter(fields.values())).grid
        phases = {phase: resample_averaging(series.nearest(phase), grid, None) for phase in fields}

        def mismatch_hu(warps: dict[float, Field]) -> float:
            warped = [warps[phase].warp(volume).values for phase, volume in phases.items()]
            return float(np.std(warped, axis=0).mean())

        to_reference, from_reference = sorted((fields, inverses), key=mismatch_hu)
        if mismatch_hu(to_reference) >= mismatch_hu(dict.fromkeys(fields, Field.zero(grid))):
            raise InputError(
                "The given motion does not bring the planning phases together. "
                "Check that it was registered on this 4D-CT, with its phases in the same order."
            )
        to_exhale = to_reference[min(fields, key=lambda phase: abs(phase - EXHALE_PHASE))]
        from_exhale = tuple(field.then(to_exhale) for field in from_reference.values())
        return cls(series.nearest(EXHALE_PHASE), tuple(fields), from_exhale)

    @classmethod
    def invented(cls, exhale: Volume, diaphragm_mm: float, rng: np.random.Generator) -> Breathing:
        """Plausible motion for a static CT: in on one path, and out on another."""
        inhale, sideways = _inhale_and_hysteresis(exhale, diaphragm_mm, rng)
        phases = np.arange(30) / 30
        depths = depth_at_phase(phases)
        loops = np.sign(np.sin(2 * np.pi * phases)) * 4 * depths * (1 - depths)
        return cls(
            exhale,
            tuple(phases),
            tuple(inhale * a + sideways * b for a, b in zip(depths, loops, strict=True)),
        )

    def field_at(self, phase: float) -> Field:
        before, after, weight = (
            part[0] for part in cyclic_neighbours(np.array(self.phases), np.array([phase]))
        )
        return self.fields[before] * (1 - weight) + self.fields[after] * weight

    def fields_both_ways(self, count: int, grid: Grid) -> tuple[list[Field], list[Field]]:
        """For evenly spaced phases: the fields that warp each to exhale, and their inverses."""
        from_exhale = [self.field_at(n / count).on(grid.with_spacing(6)) for n in range(count)]
        return [field.inverse() for field in from_exhale], from_exhale

    def anatomy(self, phase: float, amplitude: float, grid: Grid) -> Volume:
        """The CT at a moment. Lung keeps its mass as it stretches."""
        field = self.field_at(phase) * amplitude
        jacobian = field.jacobian()
        field = field.on(grid.with_spacing(min(field.grid.spacing_mm)))
        ct = field.warp(self.exhale, None, grid)
        thinning = (
            Field.zero(field.grid)
            .warp(jacobian.with_values(jacobian.values.clip(0.6, 1.4) - 1), None, grid)
            .values
        )
        # Air and soft tissue keep their density; the change is greatest for lung at -600 HU.
        thinning *= np.clip(np.minimum(ct.values - AIR_HU, -200 - ct.values), 0, None)
        return ct.with_values(np.add(ct.values, thinning, out=thinning))

    def series(self, count: int, grid: Grid) -> PhaseSeries:
        return PhaseSeries.evenly_spaced([self.anatomy(n / count, 1, grid) for n in range(count)])


def _inhale_and_hysteresis(
    exhale: Volume, diaphragm_mm: float, rng: np.random.Generator
) -> tuple[Field, Field]:
    """The diaphragm draws the chest's contents down along a still wall, while its front lifts."""
    voxel_mm = 5.0
    coarse = resample_averaging(exhale, exhale.grid.with_spacing(voxel_mm), None)
    grid, lungs = coarse.grid, lung_mask(coarse.values)
    if lungs.sum() * grid.voxel_cc < 300:
        raise InputError("The CT shows no lungs to breathe with. Give a CT of the thorax, or a 4D-CT.")
    _, y, z = grid.coordinates_mm()
    points_mm = grid.points_mm(lungs)
    dome_mm, apex_mm = np.percentile(points_mm[:, 2], (15, 99.5))
    front_mm, back_mm = np.percentile(points_mm[:, 1], (1, 99))

    between_lungs = (
        np.maximum.accumulate(lungs, axis=2) & np.maximum.accumulate(lungs[:, :, ::-1], axis=2)[:, :, ::-1]
    )
    cavity = np.maximum.accumulate(between_lungs[::-1])[::-1]  # carried down through the abdomen
    spine = (blur(coarse.values > 130, 1.5) > 0.12) & (y > (front_mm + back_mm) / 2) & ~lungs
    mobile = blur(cavity & ~spine, 1.6)
    descent = np.interp(z, (dome_mm - 220, dome_mm - 40, dome_mm, apex_mm), (0.3, 1, 1, 0))
    down = mobile * descent * (1 + 0.18 * smooth_noise(grid, 70, rng))
    forwards = (
        np.clip((back_mm - 30 - y) / (back_mm - front_mm), 0, 1)
        * (0.4 + 0.6 * descent)
        * rng.uniform(0.1, 0.3)
    )
    wander = Field.random(grid, 0.06, 60, rng).on(grid).shift_mm * down
    inhale = np.array(np.broadcast_arrays(0, forwards, down)) + wander
    hysteresis = np.array([0.03, 0.08, 0])[:, None, None, None] * down * rng.choice((-1, 1))
    return Field(inhale.astype(np.float32), grid) * diaphragm_mm, Field(
        hysteresis.astype(np.float32), grid
    ) * diaphragm_mm
