"""Contours and doses, carried between images of one patient."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from protonverify.core.grid import Grid
from protonverify.core.structures import Structures, index_spans
from protonverify.core.volume import Dose, Volume
from protonverify.motion.field import Field
from protonverify.motion.registration import register_onto


def warp_structures(structures: Structures, field: Field, grid: Grid) -> Structures:
    """Onto parts of the grid. Couches and the like do not move with the patient."""
    still, reach_mm = structures.with_role("support"), np.abs(field.shift_mm).max(axis=(1, 2, 3))

    def warped(mask: Volume) -> Volume:
        spans = np.add(index_spans(mask.values > 0), (-1, 1))
        corners_mm = mask.grid.to_patient(np.stack(np.meshgrid(*spans), axis=-1).reshape(-1, 3))
        ends = grid.to_index([corners_mm.min(axis=0) - reach_mm, corners_mm.max(axis=0) + reach_mm])
        return field.warp(mask, 0, grid.aligned_over(grid.to_patient(ends.clip(0, grid.size - 1))))

    masks = {
        name: warped(mask) if name not in still and mask.values.any() else mask
        for name, mask in structures.masks.items()
    }
    return replace(structures, masks=masks)


@dataclass(frozen=True, eq=False)
class Anatomy:
    """The images of one day by name, each linked to exhale."""

    images: dict[str, Volume]
    fields: dict[str, Field]  # each warps exhale onto that image

    @classmethod
    def registered(cls, images: dict[str, Volume], exhale: str) -> Anatomy:
        distinct = list(dict.fromkeys(images.values()))
        fields = dict(zip(distinct, register_onto(distinct, images[exhale]), strict=True))
        return cls(images, {name: fields[image] for name, image in images.items()})

    def structures_on(self, name: str, at_exhale: Structures) -> Structures:
        return warp_structures(at_exhale, self.fields[name], self.images[name].grid)

    def at_exhale(self, doses: Iterable[tuple[str, Dose]]) -> Dose:
        """The sum of doses on the named images, where each piece of tissue lies at exhale."""
        first, *others = (self.fields[name].inverse().warp(dose, 0) for name, dose in doses)
        return first.with_values(sum((dose.values for dose in others), first.values))
