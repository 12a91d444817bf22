"""Training cases for the cascade: an anatomy, a plan on it, and several deliveries of that plan.

Each delivery has its own errors, probe pose, noise and true tissues. All are drawn apart from the anatomy
and from each other; otherwise a network could learn to paint a plausible dose without reading the signal.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from protonverify.acoustics.long_waves import Listener, LongWaves
from protonverify.acoustics.probe import Pose, Probe, add_noise
from protonverify.acoustics.solver import LONG_WAVES, WaveOperator
from protonverify.acoustics.time_reversal import MAX_ITERATIONS, MIN_ITERATIONS, TimeReversal
from protonverify.acoustics.tissue import TISSUES, Medium, Tissue
from protonverify.core.errors import InputError
from protonverify.core.grid import Array, Grid
from protonverify.core.plan import Plan
from protonverify.core.sampling import blur, resample, smooth_noise
from protonverify.core.structures import SKIN_HU, centroid_mm
from protonverify.core.volume import AIR_HU, Volume
from protonverify.dose.calibration import GENERIC_CALIBRATION
from protonverify.dose.pencil import dose_along_beams
from protonverify.dose.planner import plan_beams
from protonverify.io.arrays import cached_arrays
from protonverify.io.volumes import read_ct, read_structures
from protonverify.motion.field import Field
from protonverify.phantoms.pelvis import PROSTATE, male_pelvis

DELIVERIES = 10
PHANTOM_TURNS = (False, True, False)
DROPPED_BEAM_SHARE = 0.07
SURROUNDED_SHARE = 0.3  # of deliveries, in which the dose beside the box sounds too
FIRST_PROBE_SHARE = 0.55  # of deliveries; the rest are shared among all probes
UNSMOOTHED_SHARE = 0.1  # of training samples, which lack the smooth dose as the paper's chain does
ROOM_MM = 50.0


@dataclass(frozen=True)
class Sources:
    patients: tuple[tuple[Path, Path, str], ...]  # CT, structures and the target's name
    probes: tuple[Probe, ...]
    tissues: tuple[Tissue, ...] = TISSUES
    phantoms: bool = True

    def __post_init__(self) -> None:
        if not (self.patients or self.phantoms):
            raise InputError("Without phantoms there is nothing to learn from. Give a --patient.")


def make_case(index: int, seed: int, cache: Path, sources: Sources) -> dict[str, Array]:
    """Arrays with a row for each delivery, on the listener's grid."""

    def simulated() -> dict[str, Array]:
        rng, patients = np.random.default_rng([seed, index, 0]), sources.patients
        if not patients or (sources.phantoms and PHANTOM_TURNS[index % len(PHANTOM_TURNS)]):
            phantom = male_pelvis(int(rng.integers(2**20, 2**31)))  # small seeds are left for demos and tests
            ct, prostate = phantom.ct, phantom.structures.find(PROSTATE)
        else:
            ct, prostate = _deformed(*patients[rng.integers(len(patients))], rng)
        stopping_power = GENERIC_CALIBRATION.stopping_power(ct)
        plan = _plan(stopping_power, prostate, rng)
        rows = [_delivery(ct, stopping_power, plan, sources, rng) for _ in range(DELIVERIES)]
        return {name: np.array([row[name] for row in rows], np.float16) for name in rows[0]}

    return cached_arrays(cache / f"deliveries_{index:04d}.npz", simulated)


def _deformed(ct_path: Path, structures: Path, name: str, rng: np.random.Generator) -> tuple[Volume, Volume]:
    ct, target = read_ct(ct_path), read_structures(structures).find(name)
    # Air around a closely cropped CT, so that no deformation pushes the patient over its edge.
    room = round(ROOM_MM / ct.grid.spacing_mm[0])
    hu = np.pad(ct.values, ((0, 0), (room, room), (room, room)), constant_values=AIR_HU)
    ct = Volume(hu, Grid.centred(hu.shape, ct.grid.spacing_mm, ct.grid.centre_mm))
    field = Field.random(ct.grid, 2.2, 25, rng) + Field.random(ct.grid, 6.0, 70, rng)
    offsets_mm = np.broadcast_arrays(*field.grid.shifted(-centroid_mm(target)).coordinates_mm())
    field += Field(np.einsum("ab,b...->a...", rng.normal(0, 0.06, (3, 3)), np.array(offsets_mm)), field.grid)
    ct = field.warp(ct)
    # Moving the thresholds' crossings makes the patient leaner or fatter, with more or less marrow.
    hu = ct.values + rng.normal(0, 18) + 20 * smooth_noise(ct.grid, 25, rng)
    return ct.with_values(np.where(ct.values > SKIN_HU, hu, ct.values)), field.warp(target, 0, ct.grid)


def _plan(stopping_power: Volume, prostate: Volume, rng: np.random.Generator) -> Plan:
    target = Field.random(stopping_power.grid, rng.uniform(0, 4), 45, rng).warp(prostate, 0)
    turned_deg = rng.normal(0, 1.5, 2) if rng.random() < 0.9 else np.array([-1, 1]) * rng.uniform(-20, 60, 2)
    return plan_beams(stopping_power, target, tuple(np.add((90, 270), turned_deg)), 2.0, rng.uniform(2, 9))


def _dose(stopping_power: Volume, plan: Plan, grid: Grid, rng: np.random.Generator) -> Volume:
    """Recalculated with errors, and bent into the dose of another target."""
    shift_mm, outputs = (
        rng.uniform(-8, 8, 3) * rng.random() ** 0.5,
        1 + rng.normal(0, 0.2 * rng.random() ** 2, 2),
    )
    outputs[rng.integers(2)] *= rng.random() > DROPPED_BEAM_SHARE
    range_errors = rng.uniform(-0.055, 0.055, rng.integers(1, 3)) * np.ones(2) * min(2 * rng.random(), 1)
    dose = np.zeros(grid.shape, np.float32)
    for beam, output, range_error in zip(plan.beams, outputs.clip(0), range_errors, strict=True):
        moved = replace(plan, beams=(replace(beam, isocentre_mm=tuple(beam.isocentre_mm + shift_mm)),))
        matter = stopping_power.with_values(stopping_power.values / np.float32(1 + range_error))
        dose += output * dose_along_beams(moved, matter, grid).values
    nodes = grid.with_spacing(8)
    along, across = (
        smooth_noise(nodes, (70, 35, 35), rng),
        [smooth_noise(nodes, (400, 40, 40), rng) for _ in "PS"],
    )
    offsets_mm = np.broadcast_arrays(*nodes.shifted(-nodes.centre_mm).coordinates_mm())
    stretch = np.array(offsets_mm) * rng.normal(0, 0.1, (3, 1, 1, 1))
    bend = Field(rng.uniform(0, 2.8) * np.array([along, *across]) + stretch, nodes)
    extra_penumbra_voxels = max(rng.uniform(-2, 1.2), 0)
    return bend.warp(Volume(blur(dose, extra_penumbra_voxels), grid))


def _delivery(
    ct: Volume, stopping_power: Volume, plan: Plan, sources: Sources, rng: np.random.Generator
) -> dict[str, Array]:
    """The true tissues and pose differ from those that reconstruction assumes."""
    probe = sources.probes[0 if rng.random() < FIRST_PROBE_SHARE else rng.integers(len(sources.probes))]
    listener, aim_mm = Listener(probe), plan.beams[0].isocentre_mm + rng.normal(0, 3.5, 3)
    pose = Pose.transperineal(aim_mm, np.clip(rng.normal(30, 5), 10, 50)).moved(0, rng.normal(0, 1, 3))
    fine, coarse = probe, listener.probe
    if rng.random() < SURROUNDED_SHARE:
        fine, coarse = fine.with_surroundings, coarse.with_surroundings
    dose = _dose(stopping_power, plan, coarse.box(pose), rng)

    mismatch = rng.uniform(0.2, 1.2)
    faster = rng.normal(0, 0.008) + rng.normal(0, 0.006, len(sources.tissues))
    tissues = tuple(
        one.scaled(1 + mismatch * speed, 1 + mismatch * rng.normal(0, 0.11))
        for one, speed in zip(sources.tissues, faster, strict=True)
    )
    true_pose = pose.moved(mismatch * rng.normal(0, 0.8, 3), mismatch * rng.normal(0, 0.6, 3))
    true_box = fine.box(true_pose)
    true_ct = Field.random(true_box, 0.5 * mismatch, 30, rng).warp(ct, AIR_HU, true_box)
    truth = Medium.from_ct(true_ct, true_box, tissues).averaged(coarse.box(true_pose))
    source_pa = truth.wave_source_pa(resample(dose, truth.grid, None).values)
    rf = WaveOperator(truth, coarse, LONG_WAVES, threaded=False).forward(source_pa)

    box = listener.probe.box(pose)
    assumed, heated = (
        Medium.from_ct(ct, probe.box(pose), one).averaged(box) for one in (sources.tissues, tissues)
    )
    # A patch of elements has 6 dB less noise than one, but this RF lacks the high frequencies' 3 dB.
    reversal = TimeReversal(LongWaves(assumed, listener), add_noise(rf, rng.uniform(5, 25), rng))
    smooth_gy = reversal.smooth_doses_gy()
    iterations = MIN_ITERATIONS if rng.random() < 0.85 else rng.choice((4, MAX_ITERATIONS, MAX_ITERATIONS))
    true_dose = resample(dose, box, None).values
    return {
        "reversed_pa": reversal.pressure_pa(iterations)[0],
        "smooth_gy": smooth_gy,
        "pascal_per_gray": assumed.pascal_per_gray,
        "true_pascal_per_gray": heated.pascal_per_gray,
        "dose": true_dose / true_dose.max(),
        "iterations": np.array(iterations),
    }


def sample(case: dict[str, Array], row: int, rng: np.random.Generator | None = None) -> Array:
    """The cascade's four inputs, the true pressure and the true dose; with `rng`, varied at random."""
    one = {name: values[row].astype(np.float32) for name, values in case.items()}
    inputs = one["reversed_pa"], one["pascal_per_gray"], *one["smooth_gy"]
    volumes = np.array([*inputs, one["true_pascal_per_gray"] * one["dose"], one["dose"]])
    if rng:
        volumes[2:4] *= rng.random() > UNSMOOTHED_SHARE * (4 if one["iterations"] > MIN_ITERATIONS else 0.5)
        # The array is symmetric both ways, though only the left-right mirror image is a likely patient.
        volumes = np.flip(volumes, tuple(axis for axis, odds in ((3, 0.5), (2, 0.35)) if rng.random() < odds))
        for axis in (1, 2, 3):
            volumes = volumes.take(np.arange(volumes.shape[axis]) + rng.integers(-2, 3), axis, mode="clip")
    return volumes
