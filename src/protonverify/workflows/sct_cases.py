"""Training cases for the three-view model: phases of a simulated 4D-CBCT, and the anatomy that was scanned."""

from pathlib import Path

import numpy as np

from protonverify.cbct.simulator import Exposure
from protonverify.core.grid import Array, vector
from protonverify.core.sampling import resample
from protonverify.core.volume import AIR_HU, PhaseSeries, Volume
from protonverify.io.arrays import cached_arrays
from protonverify.io.volumes import read_ct
from protonverify.motion.field import Field
from protonverify.networks.three_view import matter_window
from protonverify.phantoms.thorax import thorax
from protonverify.workflows.cbct import (
    ReconstructionSettings,
    SimulationSettings,
    reconstruct_cbct,
    simulate_day,
)


def make_case(index: int, seed: int, cache: Path, cts: list[Path]) -> dict[str, Array]:
    """The cases go through the CTs and two phantoms in turn."""
    turn = index % (len(cts) + 2)
    rng = np.random.default_rng([seed, index, 4])
    return cached_arrays(
        cache / f"scan_{index:04d}.npz", lambda: _scan(cts[turn] if turn < len(cts) else None, rng)
    )


def _another_build(ct: Volume, rng: np.random.Generator) -> Volume:
    """Stretched and bent, but no wider than the scanned field."""
    spacing_mm = np.array(ct.grid.spacing_mm) * rng.uniform(0.93, 1.15) * rng.uniform(0.95, 1.05, 3)
    spacing_mm[:2] *= min(480 / (spacing_mm[0] * ct.grid.size[0]), 1)
    stretched = Volume(ct.values, ct.grid.centred(ct.grid.shape, spacing_mm))
    return Field.random(stretched.grid, 3.0, 90, rng).warp(stretched)


def _scan(path: Path | None, rng: np.random.Generator) -> dict[str, Array]:
    # Phantoms with small seeds are left for demos and tests.
    ct = _another_build(read_ct(path) if path else thorax(int(rng.integers(2**20, 2**31))).ct, rng)
    slack_mm = max(ct.grid.extent_mm[2] / 2 - 100, 0)
    settings = SimulationSettings(
        seed=int(rng.integers(2**20, 2**31)),
        isocentre_mm=vector((*rng.normal(0, (12, 20)), rng.uniform(-slack_mm, slack_mm))),
        exposure=Exposure(
            photons_per_mm2=5e4 * 2 ** rng.uniform(-1.5, 1.5),
            scatter=Exposure.scatter * rng.uniform(0.55, 1.35),
        ),
    )
    day = simulate_day(PhaseSeries.evenly_spaced([ct]), None, settings)
    cbct = reconstruct_cbct(day.scan, day.planning, ReconstructionSettings())
    cbct_hu = np.array([volume.values for volume in cbct.series.volumes])
    true_hu = np.array([resample(volume, cbct.series.grid, AIR_HU).values for volume in day.truth.volumes])
    window = (slice(None), *matter_window(cbct_hu[0]))
    true_hu = np.where(cbct.field.values, true_hu, AIR_HU)
    return {
        "cbct_hu": np.rint(cbct_hu[window]).astype(np.int16),
        "true_hu": np.rint(true_hu[window]).astype(np.int16),
    }
