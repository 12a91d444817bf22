"""The acoustic forward problem as k-wave-python solves it."""

import numpy as np

from protonverify.acoustics.probe import Probe
from protonverify.acoustics.solver import FULL_BAND
from protonverify.acoustics.tissue import Medium
from protonverify.core.grid import Array
from protonverify.peers.process import run_peer


def _run(
    source_pa: Array, medium: Medium, probe: Probe, substeps: int, steps: list[int], pml: int
) -> dict[str, Array]:
    sensors = np.zeros(probe.box_shape, bool)
    sensors[0][probe.footprint().window] = True
    maps = {
        name: getattr(medium, name) for name in ("sound_speed_m_s", "density_kg_m3", "attenuation_db_cm_mhz")
    }
    return run_peer(
        "kwave",
        source_pa=source_pa,
        sensors=sensors,
        spacing_m=probe.voxel_mm / 1000,
        dt_s=1 / probe.sampling_rate_hz / substeps,
        steps=steps,
        pml_voxels=pml,
        **maps,
    )


def kwave_pressure(
    source_pa: Array, medium: Medium, probe: Probe, substeps: int = 4, pml_voxels: int = FULL_BAND.pml_voxels
) -> Array:
    """[element, sample], without the pass band. One time step to a sample is 10% from converged."""
    traces = _run(source_pa, medium, probe, substeps, [probe.samples * substeps], pml_voxels)["pressure_pa"]
    return probe.footprint().forward(traces[:, ::substeps].astype(np.float32))


def kwave_seconds(source_pa: Array, medium: Medium, probe: Probe, timed_steps: int) -> float:
    """The time of a whole run at one step to a sample: its set-up, plus the steps extrapolated from some."""
    few = 2
    _, short, long = _run(source_pa, medium, probe, 1, [few, few, timed_steps], FULL_BAND.pml_voxels)[
        "seconds"
    ]
    return float(short + (long - short) / (timed_steps - few) * (probe.samples - few))
