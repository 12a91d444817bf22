"""The proton-acoustic cascade: restore the pressure, divide it by rho Gamma, and correct the dose."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from protonverify.core.grid import Array
from protonverify.networks.unet import UNet

TYPICAL_PASCAL_PER_GRAY = 500.0
PRESSURE_LOSS_WEIGHT = 2e-6  # the paper's, for pressures of up to 1520 Pa at a dose of 1


class Cascade(nn.Module):
    def __init__(
        self, widths: tuple[int, ...] = (16, 32, 64, 112), convolutions: tuple[int, ...] = (1, 1, 2, 2)
    ) -> None:
        super().__init__()
        self.architecture = {"widths": widths, "convolutions": convolutions}
        self.pressure = UNet(3, 3, 2, list(widths), list(convolutions))
        self.dose = UNet(3, 3, 1, list(widths), list(convolutions))
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]

    def forward(self, reversed_pressure: Tensor, pascal_per_gray: Tensor) -> tuple[Tensor, Tensor]:
        """Pressure and dose [k, j, i], scaled to a maximum dose of 1 whatever the scale of the input."""
        image = reversed_pressure / (3 * reversed_pressure.square().mean().sqrt())
        tissue = pascal_per_gray / TYPICAL_PASCAL_PER_GRAY
        depth = torch.linspace(-1, 1, len(image))[:, None, None].expand_as(image)
        # Pressure has sharp edges where tissues meet. They are in the inputs, so smooth gains suffice.
        on_tissue, on_image = _enlarged(self.pressure(_channels(image, tissue, depth)))
        pressure = on_tissue * pascal_per_gray + on_image * image * TYPICAL_PASCAL_PER_GRAY
        rough_dose = pressure / pascal_per_gray
        correction = self.dose(_channels(2 * rough_dose, image, tissue))
        return pressure, _enlarged(functional.avg_pool3d(rough_dose[None, None], 2) + correction)[0]

    def loss(
        self, reversed_pressure: Array, pascal_per_gray: Array, true_pressure: Array, true_dose: Array
    ) -> Tensor:
        pressure, dose = self(_tensor(reversed_pressure), _tensor(pascal_per_gray))
        pressure_loss = functional.mse_loss(pressure, _tensor(true_pressure))
        return PRESSURE_LOSS_WEIGHT * pressure_loss + functional.mse_loss(dose, _tensor(true_dose))

    @torch.inference_mode()
    def predict(self, reversed_pressure: Array, pascal_per_gray: Array) -> tuple[Array, Array]:
        """The mean over the input and its left-right mirror image, for which the array is the same."""
        self.eval()
        inputs = _tensor(reversed_pressure), _tensor(pascal_per_gray)
        both = torch.stack(self(*inputs)) + torch.stack(self(*(one.flip(-1) for one in inputs))).flip(-1)
        pressure, dose = (both / 2).clamp(min=0).numpy()
        return pressure, dose


def _tensor(values: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.float32))


def _channels(*volumes: Tensor) -> Tensor:
    return torch.stack(volumes, dim=-1)[None].movedim(-1, 1)


def _enlarged(maps: Tensor) -> Tensor:
    """Trilinear doubling of [1, channel, k, j, i], as three matrix products, whose gradients are cheap."""
    along_k, along_j, along_i = (
        functional.interpolate(torch.eye(count)[None], scale_factor=2, mode="linear")[0]
        for count in maps.shape[2:]
    )
    in_plane = along_j.T @ maps[0].contiguous() @ along_i
    return (along_k.T @ in_plane.flatten(2)).unflatten(2, in_plane.shape[2:])
