"""Synthetic CT from cone-beam CT: an axial, a coronal and a sagittal U-Net, whose outputs are averaged."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from protonverify.core.grid import Array
from protonverify.core.sampling import blur
from protonverify.core.volume import AIR_HU
from protonverify.networks.unet import UNet

VOXEL_MM = 2.0
VIEWS = ("axial", "coronal", "sagittal")  # in the order of the array axis that each slices
UNIT_HU = 500.0
CONTEXT_MM = 24.0
SLICES_PER_BATCH = 8
MATTER_HU = -700
MARGIN_VOXELS = 6


class SliceNetwork(nn.Module):
    """[batch, 4, rows, columns] -> [batch, rows, columns] in HU.

    The inputs are a slice between its neighbours, and a wide 3D blur that tells how much tissue is around it.
    """

    def __init__(self, widths: tuple[int, ...], convolutions: tuple[int, ...]) -> None:
        super().__init__()
        self.unet = UNet(2, 4, 8, list(widths), list(convolutions))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, stacks_hu: Tensor) -> Tensor:
        rows, columns = stacks_hu.shape[2:]
        stacks = functional.pad(stacks_hu / UNIT_HU + 1, (0, columns % 2, 0, rows % 2), mode="replicate")
        maps = functional.pixel_shuffle(self.unet(stacks.contiguous(memory_format=torch.channels_last)), 2)
        corrected = stacks[:, 1] * (1 + 0.25 * maps[:, 0]) + 0.25 * maps[:, 1]
        return (corrected[:, :rows, :columns] - 1) * UNIT_HU


class ThreeView(nn.Module):
    def __init__(
        self,
        widths: tuple[int, ...] = (32, 48, 80, 112, 128),
        convolutions: tuple[int, ...] = (2, 2, 2, 2, 2),
    ) -> None:
        super().__init__()
        self.architecture = {"widths": widths, "convolutions": convolutions}
        self.views = nn.ModuleDict({view: SliceNetwork(widths, convolutions) for view in VIEWS})

    def network(self, view: str) -> SliceNetwork:
        return cast(SliceNetwork, self.views[view])

    @torch.inference_mode()
    def predict(self, cbct_hu: Array) -> Array:
        """For an upright volume with voxels of VOXEL_MM."""
        self.eval()
        window = matter_window(cbct_hu)
        cropped = cbct_hu[window]
        context, total = context_of(cropped), np.zeros(cropped.shape, np.float32)
        for axis, view in enumerate(VIEWS):
            for first in range(0, cropped.shape[axis], SLICES_PER_BATCH):
                indices = np.arange(first, min(first + SLICES_PER_BATCH, cropped.shape[axis]))
                stacks = torch.from_numpy(slice_stacks(cropped, context, axis, indices))
                np.moveaxis(total, axis, 0)[indices] += self.network(view)(stacks).numpy()
        synthetic_hu = np.full(cbct_hu.shape, AIR_HU, np.float32)
        synthetic_hu[window] = np.maximum(total / len(VIEWS), AIR_HU)
        return synthetic_hu


def matter_window(hu: Array) -> tuple[slice, ...]:
    """All slices, and in them the rows and columns that hold more than air and streaks."""
    matter = blur(hu, 1.5).max(axis=0) > MATTER_HU
    spans = (np.flatnonzero(matter.any(axis=axis)) if matter.any() else (0,) for axis in (1, 0))
    return slice(None), *(
        slice(max(span[0] - MARGIN_VOXELS, 0), span[-1] + MARGIN_VOXELS + 1) for span in spans
    )


def context_of(hu: Array) -> Array:
    return blur(hu, CONTEXT_MM / VOXEL_MM)


def slice_stacks(hu: Array, context: Array, axis: int, indices: Array) -> Array:
    slices = np.moveaxis(hu, axis, 0)
    neighbours = slices[np.clip(indices[:, None] + (-1, 0, 1), 0, len(slices) - 1)]
    return np.concatenate(
        [neighbours, np.moveaxis(context, axis, 0)[indices, None]], axis=1, dtype=np.float32
    )
