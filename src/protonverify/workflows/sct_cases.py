"""Training cases for the three-view model: phases of a simulated 4D-CBCT, and the true anatomy."""

from pathlib import Path

import numpy as np

from protonverify.cbct.simulator import Exposure
from protonverify.core.grid import Array, vector
from protonverify.core.sampling import resample
from protonverify.core.volume import AIR_HU, PhaseSeries, Volume
from protonverify.io.arrays import cached_arrays
from protonverify.io.volumes import read_ct
from protonverify.motion.field import Field
from protonverify.networks.three_view import context_of, matter_window, slice_stacks
from protonverify.phantoms.thorax import thorax
from protonverify.workflows.cbct import (
    ReconstructionSettings,
    SimulationSettings,
    reconstruct_cbct,
    simulate_day,
)
from protonverify.workflows.prior import Prior

PATCH_VOXELS = ((112, 160), (80, 176), (80, 128))  # for axial, coronal and sagittal slices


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
    cbct = reconstruct_cbct(day.scan, Prior(day.planning), ReconstructionSettings())
    cbct_hu = np.array([volume.values for volume in cbct.series.volumes])
    true_hu = np.array([resample(volume, cbct.series.grid, AIR_HU).values for volume in day.truth.volumes])
    window = (slice(None), *matter_window(cbct_hu[0]))
    true_hu = np.where(cbct.field.values, true_hu, AIR_HU)
    return {
        "cbct_hu": np.rint(cbct_hu[window]).astype(np.int16),
        "true_hu": np.rint(true_hu[window]).astype(np.int16),
    }


class SliceSource:
    """Pairs of a CBCT slice stack and its true slice, cut from one case."""

    def __init__(self, case: dict[str, Array]) -> None:
        self.cbct_hu, self.true_hu = case["cbct_hu"], case["true_hu"]
        # So wide a blur is the same in every phase.
        self._contexts = context_of(self.cbct_hu[0]), context_of(self.true_hu[0])

    def pair(self, axis: int, rng: np.random.Generator) -> tuple[Array, Array]:
        phase, index = rng.integers(len(self.cbct_hu)), rng.integers(self.cbct_hu.shape[axis + 1], size=1)
        scanned, true = (
            slice_stacks(hu[phase], context, axis, index)[0]
            for hu, context in zip((self.cbct_hu, self.true_hu), self._contexts, strict=True)
        )
        # Other scanners have weaker or stronger artefacts, and another calibration.
        strength = 1 if rng.random() < 0.5 else rng.uniform(0.3, 1.3)
        scanned = AIR_HU + (true + strength * (scanned - true) - AIR_HU) * rng.uniform(0.96, 1.04)
        both = np.concatenate([scanned, true[1:2]])
        for along, wanted in enumerate(PATCH_VOXELS[axis], 1):
            spare = both.shape[along] - wanted
            # Half of the patches touch an edge, or the skin would be seen far less often than the middle.
            first = round(spare * np.clip(rng.uniform(-0.5, 1.5), 0, 1))
            both = both.take(first + np.arange(wanted), along, mode="clip")
            both = np.flip(both, along) if rng.random() < 0.5 else both
        return both[:-1], both[-1]
