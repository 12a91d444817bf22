"""The acoustic forward problem as k-wave-python solves it."""

import numpy as np
from scipy import fft

from protonverify.acoustics.probe import Probe
from protonverify.acoustics.solver import PML_VOXELS
from protonverify.acoustics.tissue import Medium
from protonverify.core.grid import Array
from protonverify.peers.process import run_peer


def _run(
    source_pa: Array, medium: Medium, probe: Probe, substeps: int, steps: list[int], pml: int
) -> dict[str, Array]:
    sensors = np.zeros(probe.box_shape, bool)
    sensors[0][probe.element_indices] = True
    maps = {
        name: medium.map_of(name) for name in ("sound_speed_m_s", "density_kg_m3", "attenuation_db_cm_mhz")
    }
    return run_peer(
        "kwave",
        source_pa=source_pa,
        sensors=sensors,
        spacing_m=probe.pitch_mm / 1000,
        dt_s=1 / probe.sampling_rate_hz / substeps,
        steps=steps,
        pml_voxels=pml,
        **maps,
    )


def kwave_rf(
    source_pa: Array, medium: Medium, probe: Probe, substeps: int = 4, pml_voxels: int = PML_VOXELS
) -> Array:
    """Band-passed RF [element, sample], with `substeps` time steps to a sample; one is 10% from converged."""
    count = probe.samples + 32  # the pass band looks ahead in time
    pressure = _run(source_pa, medium, probe, substeps, [count * substeps], pml_voxels)["pressure_pa"][
        :, ::substeps
    ]
    # Pressure that starts from rest is even in time, so a cosine transform filters it without an edge.
    gain = probe.gain(np.linspace(0, probe.sampling_rate_hz / 2, count))
    return fft.idct(fft.dct(pressure, type=1) * gain, type=1)[:, : probe.samples].astype(np.float32)


def kwave_seconds(source_pa: Array, medium: Medium, probe: Probe, timed_steps: int) -> float:
    """The time of a whole run at one step to a sample: its set-up, plus the steps extrapolated from some."""
    few = 2
    _, short, long = _run(source_pa, medium, probe, 1, [few, few, timed_steps], PML_VOXELS)["seconds"]
    return float(short + (long - short) / (timed_steps - few) * (probe.samples - few))
