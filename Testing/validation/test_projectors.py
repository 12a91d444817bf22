import numpy as np
import pytest

from protonverify.cbct.geometry import Geometry, axial_first, to_attenuation
from protonverify.cbct.projector import Projector
from protonverify.core.sampling import resample_averaging
from protonverify.core.volume import AIR_HU
from protonverify.peers.rtk import rtk_back_project, rtk_forward
from protonverify.phantoms.thorax import thorax
from support import need_peer, relative_error


def test_both_projectors_are_within_half_a_percent_of_rtk(record_property):
    need_peer("rtk")
    geometry = Geometry.half_fan((6.0, -4.0, 10.0), views=37)
    grid = axial_first(geometry.grid(2))
    volume = to_attenuation(resample_averaging(thorax(1).ct, grid, AIR_HU).values)
    # The two treat the outermost half voxel differently, so the patient ends inside the volume.
    volume[:, :, :8] = volume[:, :, -8:] = 0
    projections, projector = rtk_forward(volume, geometry, grid), Projector(geometry, grid)
    errors = [
        relative_error(projector.forward(volume), projections),
        relative_error(projector.back_project(projections)[0], rtk_back_project(projections, geometry, grid)),
    ]
    record_property("error_percent", 100 * np.array(errors))
    assert errors == pytest.approx([0, 0], abs=0.005)
