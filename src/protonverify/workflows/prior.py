"""What the planning 4D-CT lends to the day: its motion, and whatever the scan does not see."""

from dataclasses import dataclass
from pathlib import Path

from protonverify.core.errors import InputError
from protonverify.core.volume import AIR_HU, PhaseSeries
from protonverify.io.transforms import read_field, read_motion
from protonverify.io.volumes import read_series
from protonverify.motion.breathing import Breathing
from protonverify.motion.field import Field


@dataclass(frozen=True, eq=False)
class Prior:
    planning: PhaseSeries
    motion: dict[float, Field] | None = None  # from another tool, in place of the built-in registration
    alignment: Field | None = None  # warps planning onto the day

    @classmethod
    def read(cls, planning: Path, motion: Path | None = None, alignment: Path | None = None) -> "Prior":
        series = read_series(planning)
        return cls(
            series,
            read_motion(motion, series.grid) if motion else None,
            read_field(alignment, series.grid) if alignment else None,
        )

    def aligned(self) -> PhaseSeries:
        """On the planning grid. Where the alignment reaches past its ends, the end slices go on."""
        return self.planning.mapped(self.alignment.warp) if self.alignment else self.planning

    def breathing(self) -> Breathing:
        if len(self.planning.volumes) < 2:
            raise InputError("The planning CT has one phase, so it shows no motion. Give the planning 4D-CT.")
        planned = (
            Breathing.given(self.planning, self.motion)
            if self.motion
            else Breathing.registered(self.planning)
        )
        if not self.alignment:
            return planned
        back = self.alignment.inverse()
        fields = tuple(self.alignment.then(field).then(back) for field in planned.fields)
        return Breathing(self.alignment.warp(planned.exhale, AIR_HU), planned.phases, fields)
