"""Training cases for the cascade: an anatomy, a probe pose, and the dose and RF of each of two beams.

Everything after the dose is close to linear, so training mixes the beams into many deliveries. The
delivery's errors and the probe's aim are drawn independently of the anatomy and of each other; otherwise
a network could learn to paint a plausible dose without reading the signal.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from protonverify.acoustics.probe import Pose, Probe, add_noise
from protonverify.acoustics.solver import WaveOperator
from protonverify.acoustics.time_reversal import MAX_ITERATIONS, USUAL_ITERATIONS, TimeReversal
from protonverify.acoustics.tissue import TISSUES, Medium
from protonverify.core.grid import Array, Grid
from protonverify.core.sampling import blur, smooth_noise
from protonverify.core.structures import centroid_mm
from protonverify.core.volume import AIR_HU, Volume
from protonverify.dose.calibration import GENERIC_CALIBRATION
from protonverify.dose.pencil import pencil_beam_dose
from protonverify.dose.planner import plan_beams
from protonverify.io.arrays import cached_arrays
from protonverify.io.volumes import read_ct, read_structures
from protonverify.motion.field import Field
from protonverify.phantoms.pelvis import PROSTATE, male_pelvis

PROBE = Probe()
DROPPED_BEAM_SHARE = 0.08
ROOM_MM = 50.0


def make_case(index: int, seed: int, cache: Path, patients: list[tuple[Path, Path, str]]) -> dict[str, Array]:
    """`patients` are (CT, structures, target name); three cases in five deform one, the rest are phantoms."""
    rng = np.random.default_rng([seed, index, 0])
    patient = patients[index // 5 % len(patients)] if patients and index % 5 % 2 == 0 else None
    case = cached_arrays(cache / f"rf_{index:04d}.npz", lambda: _simulate(*_anatomy(patient, rng), rng))
    reversal_rng = np.random.default_rng([seed, index, 1])
    reversal = cached_arrays(cache / f"reversal_{index:04d}.npz", lambda: _reverse(case, reversal_rng))
    return {
        **reversal,
        **{name: case[name] for name in ("dose_gy", "pascal_per_gray", "true_pascal_per_gray")},
    }


def _anatomy(patient: tuple[Path, Path, str] | None, rng: np.random.Generator) -> tuple[Volume, Volume]:
    if patient is None:
        phantom = male_pelvis(int(rng.integers(2**20, 2**31)))  # small seeds are left for demos and tests
        return phantom.ct, phantom.structures.find(PROSTATE)
    ct, target = read_ct(patient[0]), read_structures(patient[1]).find(patient[2])
    # Air around a closely cropped CT, so that no deformation pushes the patient over its edge.
    room = round(ROOM_MM / ct.grid.spacing_mm[0])
    hu = np.pad(ct.values, ((0, 0), (room, room), (room, room)), constant_values=AIR_HU)
    ct = Volume(hu, Grid.centred(hu.shape, ct.grid.spacing_mm, ct.grid.centre_mm))
    field = Field.random(ct.grid, 2.0, 25, rng) + Field.random(ct.grid, 6.0, 70, rng)
    offsets_mm = np.broadcast_arrays(*field.grid.shifted(-centroid_mm(target)).coordinates_mm())
    field += Field(np.einsum("ab,b...->a...", rng.normal(0, 0.05, (3, 3)), np.array(offsets_mm)), field.grid)
    ct = field.warp(ct)
    # Moving the thresholds' crossings makes the patient leaner or fatter, with more or less marrow.
    hu = ct.values + rng.normal(0, 14) + 16 * smooth_noise(ct.grid, 25, rng)
    return ct.with_values(np.where(ct.values > -500, hu, ct.values)), field.warp(target, 0, ct.grid)


def _deliver(ct: Volume, prostate: Volume, box: Grid, rng: np.random.Generator) -> Array:
    """Each beam's physical dose in the box, recalculated with set-up and range errors."""
    target = Field.random(ct.grid, 3.5, 45, rng).warp(prostate, 0)
    lateral = rng.random() < 0.85
    gantry_deg = np.array([90, 270]) + (
        rng.normal(0, 2, 2) if lateral else np.array([-1, 1]) * rng.uniform(-20, 70, 2)
    )
    stopping_power = GENERIC_CALIBRATION.stopping_power(ct)
    plan = plan_beams(stopping_power, target, tuple(gantry_deg), 2.0, margin_mm=rng.uniform(1, 11))
    shift_mm, extra_penumbra_voxels = rng.uniform(-8, 8, 3) * rng.random(), max(rng.uniform(-1.5, 2.5), 0)
    doses = []
    for beam in plan.beams:
        on_the_day = stopping_power.with_values(
            stopping_power.values * (1 + rng.uniform(-0.05, 0.05) * rng.random())
        )
        moved = replace(plan, beams=(replace(beam, isocentre_mm=tuple(beam.isocentre_mm + shift_mm)),))
        doses.append(blur(pencil_beam_dose(moved, on_the_day, box).physical().values, extra_penumbra_voxels))
    return np.array(doses)


def _simulate(ct: Volume, prostate: Volume, rng: np.random.Generator) -> dict[str, Array]:
    """The true tissues differ from those that reconstruction will assume, in properties and in position."""
    box = PROBE.box(Pose.transperineal(centroid_mm(prostate) + rng.normal(0, 4, 3), rng.normal(30, 4)))
    doses_gy = _deliver(ct, prostate, box, rng)
    mismatch = rng.random()
    tissues = tuple(
        replace(
            tissue,
            sound_speed_m_s=tissue.sound_speed_m_s * (1 + mismatch * rng.normal(0, 0.012)),
            grueneisen=tissue.grueneisen * (1 + mismatch * rng.normal(0, 0.12)),
        )
        for tissue in TISSUES
    )
    truth, assumed = (
        Medium.from_ct(ct.shifted(mismatch * rng.normal(0, 0.8, 3)), box, tissues),
        Medium.from_ct(ct, box),
    )
    waves = WaveOperator(truth, PROBE)
    return {
        "rf_pa": np.array([waves.forward(truth.wave_source_pa(dose)) for dose in doses_gy], np.float16),
        "dose_gy": doses_gy.astype(np.float16),
        "labels": assumed.labels,
        "pascal_per_gray": assumed.pascal_per_gray.astype(np.float16),
        "true_pascal_per_gray": truth.pascal_per_gray.astype(np.float16),
    }


def _reverse(case: dict[str, Array], rng: np.random.Generator) -> dict[str, Array]:
    reversal = TimeReversal(Medium(Grid.centred(PROBE.box_shape, PROBE.pitch_mm), case["labels"]), PROBE)
    iterations, snr_db = MAX_ITERATIONS if rng.random() < 0.12 else USUAL_ITERATIONS, rng.uniform(3, 20)
    noisy = (add_noise(rf.astype(np.float32), snr_db, rng) for rf in case["rf_pa"])
    return {
        "reversed_pa": np.array([reversal.reverse(rf, iterations).pressure_pa for rf in noisy], np.float16)
    }


def delivery(case: dict[str, Array], rng: np.random.Generator | None = None) -> tuple[Array, ...]:
    """The cascade's inputs and targets for both beams as planned, or for a random mixture of them."""
    outputs = np.ones(2, np.float32)
    if rng:
        outputs[:] = rng.uniform(0.6, 1.4, 2)
        outputs[rng.integers(2)] *= rng.random() > DROPPED_BEAM_SHARE
    reversed_pa, dose = (np.tensordot(outputs, case[name], 1) for name in ("reversed_pa", "dose_gy"))
    dose /= dose.max()
    volumes = np.array([reversed_pa, case["pascal_per_gray"], case["true_pascal_per_gray"] * dose, dose])
    if rng:
        # The array is symmetric both ways, though only the left-right mirror image is a likely patient.
        volumes = np.flip(volumes, tuple(axis for axis, odds in ((3, 0.5), (2, 0.3)) if rng.random() < odds))
        for axis in (1, 2, 3):
            moved = np.arange(volumes.shape[axis]) + rng.integers(-3, 4)
            volumes = volumes.take(moved, axis, mode="clip")
    return tuple(volumes)
