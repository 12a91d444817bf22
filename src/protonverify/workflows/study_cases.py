"""Test deliveries with known errors, whose RF comes from another patient model than reconstruction's."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from protonverify.acoustics.probe import Pose
from protonverify.acoustics.tissue import TISSUES, Medium, Tissue
from protonverify.core.grid import Array, vector
from protonverify.core.structures import Structures, centroid_mm
from protonverify.core.volume import Volume
from protonverify.io.volumes import read_ct, read_structures
from protonverify.motion.field import Field
from protonverify.phantoms.pelvis import PROSTATE, male_pelvis
from protonverify.workflows.acoustic_simulation import RecordingSettings, pressures_pa
from protonverify.workflows.delivery import USUAL_DOSE_SETTINGS, BeamDoses, Delivery
from protonverify.workflows.dose import DoseCalculator, PlanSettings, make_plan

LARGEST_SHIFT_MM = 8.0
LARGEST_RANGE_PERCENT = 5.0
LARGEST_OUTPUT_ERROR = 0.05
SPEED_ERROR = 0.01
GRUENEISEN_ERROR = 0.1
RIGID_ANATOMY_ERROR_MM = 0.9  # with the next, 1 mm RMS
WAVY_ANATOMY_ERROR_MM = 0.25  # along each axis
POSE_ERROR = (2.0, 2.0)  # mm and degrees, where the pose is wrong


@dataclass(frozen=True, eq=False)
class Anatomy:
    """With its plan and probe pose, as reconstruction knows them."""

    name: str
    ct: Volume
    calculator: DoseCalculator
    pose: Pose

    @classmethod
    def of(cls, name: str, ct: Volume, structures: Structures, target: str) -> "Anatomy":
        plan = make_plan(ct, structures, PlanSettings(target, (90, 270)))
        pose = Pose.transperineal(centroid_mm(structures.find(target)))
        return cls(name, ct, DoseCalculator(plan, USUAL_DOSE_SETTINGS), pose)

    @classmethod
    def read(cls, name: str, ct: Path, structures: Path, target: str) -> "Anatomy":
        return cls.of(name, read_ct(ct), read_structures(structures), target)

    @classmethod
    def phantom(cls, seed: int) -> "Anatomy":
        phantom = male_pelvis(seed)
        return cls.of(f"phantom {seed}", phantom.ct, phantom.structures, PROSTATE)


def _direction(rng: np.random.Generator) -> Array:
    direction = rng.normal(size=3)
    return direction / np.linalg.norm(direction)


def random_delivery(beams: int, rng: np.random.Generator) -> Delivery:
    return Delivery(
        vector(_direction(rng) * LARGEST_SHIFT_MM * rng.random() ** 0.5),
        tuple(rng.uniform(-LARGEST_RANGE_PERCENT, LARGEST_RANGE_PERCENT, beams)),
        tuple(1 + rng.uniform(-LARGEST_OUTPUT_ERROR, LARGEST_OUTPUT_ERROR, beams)),
    )


def wrong_tissues(rng: np.random.Generator) -> tuple[Tissue, ...]:
    """Of one patient: each tissue's speed and Grueneisen value is too high or too low."""
    signs = rng.choice((-1, 1), (len(TISSUES), 2)) * (SPEED_ERROR, GRUENEISEN_ERROR)
    return tuple(one.scaled(*(1 + errors)) for one, errors in zip(TISSUES, signs, strict=True))


def delivered(
    anatomy: Anatomy,
    delivery: Delivery,
    settings: RecordingSettings,
    wrong_pose: bool,
    rng: np.random.Generator,
) -> dict[str, Array]:
    """Each beam's pressure at the elements, and the dose and initial pressure in the box, on a day when the
    anatomy is a millimetre off. The settings hold the true tissues.
    """
    ct, box = anatomy.ct, settings.probe.box(anatomy.pose)
    day = (
        Field.random(ct.grid, WAVY_ANATOMY_ERROR_MM, 40, rng)
        .warp(ct)
        .shifted(RIGID_ANATOMY_ERROR_MM * _direction(rng))
    )
    if wrong_pose:
        settings = replace(
            settings, pose=anatomy.pose.moved(*(size * _direction(rng) for size in POSE_ERROR))
        )
    beams = BeamDoses(anatomy.calculator, day)
    doses_gy = beams.of(delivery, settings.domain.box(settings.pose))
    dose_gy = (
        doses_gy if doses_gy.shape[1:] == box.shape and not wrong_pose else beams.of(delivery, box)
    ).sum(axis=0)
    return {
        "pressure_pa": pressures_pa(day, doses_gy, settings),
        "dose_gy": dose_gy,
        "initial_pa": Medium.from_ct(day, box, settings.tissues).pascal_per_gray * dose_gy,
    }
