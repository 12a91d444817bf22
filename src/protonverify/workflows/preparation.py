"""Before treatment: the signals of a plan and of its errors, for one CT and probe pose."""

import hashlib
from dataclasses import asdict
from typing import Any

import numpy as np

from protonverify.acoustics.probe import Pose, Probe
from protonverify.acoustics.responses import BeamSource, compute_responses
from protonverify.acoustics.tissue import TISSUES, Tissue
from protonverify.core.errors import InputError
from protonverify.core.grid import Array
from protonverify.core.volume import Volume
from protonverify.io.prepared import Prepared
from protonverify.workflows.acoustic_simulation import require_aimed_at, require_inside_ct
from protonverify.workflows.delivery import BeamDoses

SOFT_TISSUE_STOPPING_POWER = 1.04


def _fingerprint(*arrays: Array) -> str:
    """Whatever file format the numbers came in."""
    return hashlib.sha256(b"".join(np.rint(one).astype(np.int32).tobytes() for one in arrays)).hexdigest()


def _ct_fingerprint(ct: Volume) -> str:
    return _fingerprint(ct.values, ct.grid.corners_mm + 0.137)  # the odd part keeps whole numbers from ties


def _made_from(ct: Volume, beams: BeamDoses, tissues: tuple[Tissue, ...]) -> dict[str, Any]:
    engine = {name: value for name, value in beams.engine.items() if name != "histories"}
    return {
        "ct_sha256": _ct_fingerprint(ct),
        "plan_uid": beams.plan.uid,
        **engine,
        "tissues": list(map(asdict, tissues)),
    }


def prepare(
    ct: Volume, beams: BeamDoses, probe: Probe, pose: Pose, tissues: tuple[Tissue, ...] = TISSUES
) -> Prepared:
    """The CT gives both the tissues and the dose, so it may be the day's CT or synthetic CT."""
    plan = beams.plan
    require_inside_ct(ct, probe.box(pose))
    require_aimed_at(beams, probe.box(pose))

    def source(n: int) -> BeamSource:
        axes = plan.beams[n].axes
        return BeamSource(
            lambda errors, grid: beams.of_beam(n, grid, errors[:2] @ axes[:2], errors[2]),
            lambda grid: beams.of_beam(n, grid, np.zeros(3), 0, "monte-carlo"),
            axes * np.array([1, 1, beams.ranges_mm[n] / SOFT_TISSUE_STOPPING_POWER / 100])[:, None],
        )

    return Prepared(
        compute_responses(ct, probe, pose, tissues, list(map(source, range(len(plan.beams))))),
        probe,
        pose,
        {beam.number: beam.name for beam in plan.beams},
        np.array([beam.axes for beam in plan.beams]),
        beams.ranges_mm,
        beams.patient,
        _made_from(ct, beams, tissues),
    )


def require_prepared_from(
    prepared: Prepared, ct: Volume, beams: BeamDoses, tissues: tuple[Tissue, ...]
) -> None:
    differing = [
        name for name, value in _made_from(ct, beams, tissues).items() if prepared.made_from[name] != value
    ]
    differing += ["beams"] * ([beam.number for beam in beams.plan.beams] != list(prepared.beams))
    if differing:
        raise InputError(
            f"The responses were prepared from other inputs; these differ: {', '.join(differing)}. "
            "Prepare them again."
        )
