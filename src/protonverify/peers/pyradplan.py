"""A plan's recalculation by pyRadPlan's proton pencil beam."""

import numpy as np

from protonverify.core.errors import InputError
from protonverify.core.grid import Array
from protonverify.core.plan import Plan
from protonverify.core.sampling import resample
from protonverify.core.structures import fill_axial_holes
from protonverify.core.volume import Volume
from protonverify.peers.process import run_peer

_BODY_FROM_HU = -900


def _run(plan: Plan, ct: Volume, target: Volume, voxel_mm: float) -> dict[str, Array]:
    if not np.allclose(ct.grid.axes, np.eye(3)) or any(
        beam.couch_deg or beam.patient_position != "HFS" or beam.range_shifter for beam in plan.beams
    ):
        raise InputError(
            "The comparison with pyRadPlan needs a CT that is not rotated, "
            "and head-first supine beams at couch 0 without a range shifter."
        )
    spots = [
        np.column_stack([np.full(len(beam.meterset), n), beam.position_mm, beam.energy_mev, beam.meterset])
        for n, beam in enumerate(plan.beams)
    ]
    return run_peer(
        "pyradplan",
        hu=ct.values.astype(np.float32),
        spacing_mm=ct.grid.spacing_mm,
        origin_mm=ct.grid.origin_mm,
        body=fill_axial_holes(ct.values > _BODY_FROM_HU),  # it calculates only inside structures
        target=resample(target.with_values(target.values.astype(np.float32)), ct.grid, 0).values > 0.5,
        gantry_deg=[beam.gantry_deg for beam in plan.beams],
        isocentre_mm=[beam.isocentre_mm for beam in plan.beams],
        spots=np.concatenate(spots),
        voxel_mm=voxel_mm,
    )


def pyradplan_seconds(plan: Plan, ct: Volume, target: Volume, voxel_mm: float) -> tuple[float, int]:
    """The seconds of one forward calculation, and the number of its spots.

    They are the plan's own, at the nearest energies of pyRadPlan's generic machine. That machine's spot
    sizes and monitor units differ from the plan's, so the work is alike but the dose is no reference.
    """
    reply = _run(plan, ct, target, voxel_mm)
    return float(reply["seconds"]), int(reply["spots"])
