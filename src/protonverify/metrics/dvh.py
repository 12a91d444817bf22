"""Dose-volume histograms."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from protonverify.core.grid import Array, Grid
from protonverify.core.sampling import box_mask, resample
from protonverify.core.structures import index_spans
from protonverify.core.volume import Dose, Volume

FINEST_SAMPLE_MM = 0.5
MAX_SAMPLES = 1_500_000
HOT_SPOT_CC = 0.03


@dataclass(frozen=True, eq=False)
class DoseVolumeHistogram:
    doses_gy: Array  # of equal samples of the structure, ascending; NaN (last) where the dose is unknown
    sample_cc: float
    relative: bool  # the doses are then not in Gy

    @classmethod
    def of(cls, dose: Dose, structure: Volume) -> DoseVolumeHistogram:
        inside = structure.values >= 0.5
        spans = index_spans(inside)
        corners_mm = structure.grid.to_patient(np.stack(np.meshgrid(*spans), axis=-1).reshape(-1, 3))
        margin_mm = max(structure.grid.spacing_mm)
        sample_mm = max(
            FINEST_SAMPLE_MM, ((np.ptp(corners_mm, axis=0) + 2 * margin_mm).prod() / MAX_SAMPLES) ** (1 / 3)
        )
        grid = Grid.covering(corners_mm, sample_mm, margin_mm)
        doses_gy = resample(dose, grid, None).values.copy()
        for box in filter(None, (dose.grid, dose.measured)):
            doses_gy[~box_mask(box, grid)] = np.nan
        samples = np.sort(doses_gy[resample(structure, grid, 0).values >= 0.5])
        return cls(samples, grid.voxel_cc, dose.kind.scale == "relative")

    def dose_to_percent(self, volume_percent: float) -> float:
        """The least dose in the hottest part: D98 is dose_to_percent(98)."""
        return float(np.percentile(self.doses_gy, 100 - volume_percent))

    def dose_to_cc(self, volume_cc: float) -> float:
        return self.dose_to_percent(min(100 * volume_cc / self.volume_cc, 100))

    @property
    def volume_cc(self) -> float:
        return len(self.doses_gy) * self.sample_cc

    def percent_receiving(self, doses_gy: Array) -> Array:
        return 100 * (1 - np.searchsorted(self.doses_gy, doses_gy) / len(self.doses_gy))

    @property
    def is_whole(self) -> bool:
        """Whether all of the structure lies where the dose is known."""
        return len(self.doses_gy) > 0 and not np.isnan(self.doses_gy[-1])

    def summary(self, levels: tuple[float, ...] = ()) -> dict[str, float]:
        """With the percent of the volume that gets at least each of the dose `levels`."""
        summary = {"volume_cc": self.volume_cc}
        if not self.is_whole:
            unknown = float(np.isnan(self.doses_gy).mean()) if len(self.doses_gy) else 1.0
            return summary | {"outside_dose_percent": 100 * unknown}
        doses = {
            "d98": self.dose_to_percent(98),
            "mean": float(self.doses_gy.mean(dtype=float)),
            "d2": self.dose_to_percent(2),
            "d0.03cc": self.dose_to_cc(HOT_SPOT_CC),
        }
        summary |= {f"v{level:g}_percent": float(self.percent_receiving(np.array(level))) for level in levels}
        return summary | {name + ("" if self.relative else "_gy"): dose for name, dose in doses.items()}
