"""Spot placement and weight optimisation. Each beam covers the target evenly on its own."""

from dataclasses import replace

import numpy as np
from scipy import ndimage, optimize

from protonverify.core.errors import InputError
from protonverify.core.grid import Array, Grid, vector
from protonverify.core.plan import Beam, Plan
from protonverify.core.progress import track
from protonverify.core.sampling import resample_mask
from protonverify.core.structures import centroid_mm
from protonverify.core.volume import Volume
from protonverify.dose import physics
from protonverify.dose.beams_eye import BeamsEye
from protonverify.dose.checks import require_calculable
from protonverify.dose.machine import GENERIC_BEAM_MODEL, BeamModel
from protonverify.dose.pencil import PencilBeamOperator, pencil_beam_dose

RAY_MM = 3.0
STEP_MM = 2.0
RAYS_BETWEEN_SPOTS = 2
SPOT_MARGIN_MM = 4.5
SURROUND_MM = 24.0
LAYER_GAP_IN_RANGE_SPREADS = 1.4
FALL_OFF_MM = 12.0
ITERATIONS = 60


def plan_beams(
    stopping_power: Volume,
    target: Volume,
    gantry_deg: tuple[float, ...],
    dose_gy: float,
    margin_mm: float = 5.0,
    model: BeamModel = GENERIC_BEAM_MODEL,
) -> Plan:
    """A plan whose mean RBE-weighted dose to the target is `dose_gy` a fraction."""
    points_mm = target.grid.points_mm(target.values >= 0.5)
    if not stopping_power.grid.contains(points_mm).all():
        raise InputError(
            "The target reaches outside the CT. Check that the structures were drawn on this CT."
        )
    grid = Grid.covering(points_mm, 2.0, margin_mm + SURROUND_MM)
    inside = resample_mask(target, grid)
    if not inside.any():
        raise InputError("The target is smaller than the planner's 2 mm voxels.")
    beyond_margin_mm = ndimage.distance_transform_edt(~inside, 2.0) - 1 - margin_mm
    # Zero, which is what lies outside the grid, must mean far away.
    nearness = Volume(np.clip(SURROUND_MM - beyond_margin_mm, 0, None), grid)

    position, no_spots = stopping_power.patient.position or "HFS", (np.empty(0),) * 3
    isocentre_mm = vector(np.round(centroid_mm(target), 1))
    beams: list[Beam] = []
    for angle in track("Planning", gantry_deg):
        beam = Beam(
            f"G{angle % 360:g}", angle % 360, 0.0, isocentre_mm, model.source_distance_mm, position, *no_spots
        )
        beam = replace(beam, number=len(beams) + 1)
        beams.append(_cover(beam, stopping_power, nearness, points_mm, margin_mm, model))
    plan = Plan(tuple(beams), model.name, patient=replace(stopping_power.patient, position=position))
    for beam in beams:
        require_calculable(beam, stopping_power)
    scale = dose_gy / pencil_beam_dose(plan, stopping_power, grid, model).values[inside].mean(dtype=float)
    return replace(plan, beams=tuple(replace(beam, meterset=beam.meterset * scale) for beam in beams))


def _cover(
    beam: Beam, stopping_power: Volume, nearness: Volume, points_mm: Array, margin_mm: float, model: BeamModel
) -> Beam:
    """The beam with spots that give the target and its margin 1 Gy."""
    seen_mm = beam.to_beams_eye(points_mm)[:, :2]
    eye = BeamsEye.through(beam, stopping_power.grid, seen_mm, margin_mm + SURROUND_MM, RAY_MM, STEP_MM)
    water_depth_mm = eye.water_depth_mm(stopping_power)
    beyond_margin_mm = SURROUND_MM - eye.sample(nearness)
    eye = replace(eye, beam=_place_spots(eye, water_depth_mm, beyond_margin_mm <= SPOT_MARGIN_MM, model))
    near = np.flatnonzero(beyond_margin_mm.min(axis=(1, 2)) < SURROUND_MM)
    operator = PencilBeamOperator(eye, water_depth_mm, model, slice(near[0], near[-1] + 1))
    in_matter = water_depth_mm[operator.planes] > 1
    protons = _optimise(operator, np.where(in_matter, beyond_margin_mm[operator.planes], np.nan))
    kept = protons > 1e-3 * protons.max()
    energy_mev = eye.beam.energy_mev[kept]
    meterset = protons[kept] / model.at(energy_mev, model.protons_per_mu)
    return replace(beam, energy_mev=energy_mev, position_mm=eye.beam.position_mm[kept], meterset=meterset)


def _place_spots(eye: BeamsEye, water_depth_mm: Array, wanted: Array, model: BeamModel) -> Beam:
    """A spot wherever a Bragg peak on a regular lattice of rays and ranges falls in the wanted region."""
    reach_mm = physics.range_mm(model.mean_mev)
    spread_mm = physics.range_spread_mm(model.mean_mev, model.spread_mev)
    deepest_mm, front_mm = water_depth_mm[wanted].max(), np.percentile(water_depth_mm[wanted], 2)
    if not (reach_mm[0] < min(front_mm + FALL_OFF_MM, deepest_mm) and deepest_mm < reach_mm[-1]):
        raise InputError(
            f"From gantry {eye.beam.gantry_deg:g} the target lies {front_mm:.0f} to {deepest_mm:.0f} mm of "
            f"water deep, but the beam model reaches from {reach_mm[0]:.0f} to {reach_mm[-1]:.0f} mm. "
            "Try another angle."
        )
    ranges_mm = [deepest_mm]
    while ranges_mm[-1] > reach_mm[0]:
        ranges_mm.append(
            ranges_mm[-1] - LAYER_GAP_IN_RANGE_SPREADS * np.interp(ranges_mm[-1], reach_mm, spread_mm)
        )
    lattice = np.s_[:, ::RAYS_BETWEEN_SPOTS, ::RAYS_BETWEEN_SPOTS]
    shallow_mm = np.where(wanted, water_depth_mm, np.inf)[lattice].min(axis=0)
    deep_mm = np.where(wanted, water_depth_mm, -np.inf)[lattice].max(axis=0)
    deeper, layers, shallower = (
        np.array(ranges_mm[:1] + ranges_mm)[n : len(ranges_mm) - 1 + n, None, None] for n in range(3)
    )
    layer, row, column = np.nonzero(
        ((deeper + layers) / 2 >= shallow_mm) & ((layers + shallower) / 2 <= deep_mm)
    )
    energy_mev = np.round(np.interp(physics.energy_mev(layers.ravel()), model.mean_mev, model.nominal_mev), 2)
    position_mm = np.column_stack([eye.x_mm[RAYS_BETWEEN_SPOTS * column], eye.y_mm[RAYS_BETWEEN_SPOTS * row]])
    return replace(
        eye.beam, energy_mev=energy_mev[layer], position_mm=position_mm, meterset=np.ones(len(layer))
    )


def _optimise(operator: PencilBeamOperator, beyond_margin_mm: Array) -> Array:
    """Least squares to 1 Gy within the margin, and against dose above a falling ceiling around it.

    Voxels whose distance is NaN do not count.
    """
    inside, around = beyond_margin_mm <= 0, beyond_margin_mm > 0
    ceiling_gy = np.where(around, np.clip(1 - beyond_margin_mm / FALL_OFF_MM, 0, 1), 1).astype(np.float32)
    importance = (inside + 0.004 * around).astype(np.float32)
    ones = np.ones(len(operator.eye.beam.energy_mev), np.float32)
    # Deep spots need far more protons than shallow ones; solving for ratios to a first guess evens that out.
    guess: Array = ones
    for _ in range(8):
        guess = (
            guess
            * operator.adjoint(inside)
            / np.maximum(operator.adjoint(inside * operator.forward(guess)), 1e-30)
        )
    unit = np.sqrt(guess * guess.mean()) + 1e-3 * guess.mean()

    def cost(ratios: Array) -> tuple[float, Array]:
        excess_gy = operator.forward(ratios * unit) - ceiling_gy
        np.maximum(excess_gy, 0, out=excess_gy, where=around)
        weighted = importance * excess_gy
        return float((weighted * excess_gy).sum(dtype=float)), 2.0 * unit.astype(float) * operator.adjoint(
            weighted
        )

    bounds = optimize.Bounds(0, np.inf)
    return (
        optimize.minimize(
            cost, guess / unit, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": ITERATIONS}
        ).x
        * unit
    )
