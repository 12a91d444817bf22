import numpy as np

from protonverify.io.volumes import read_series
from protonverify.motion.breathing import Breathing
from support import real_data


def test_landmarks_of_a_real_4d_ct_are_followed_to_half_a_voxel(record_property):
    popi = real_data("thorax/popi")
    breathing = Breathing.registered(read_series(popi / "4dct"))  # voxels of 5 x 5 x 6 mm
    inhale_mm, exhale_mm = (
        np.loadtxt(popi / f"landmarks/phase_{phase}.csv", delimiter=",", skiprows=1) for phase in (10, 50)
    )
    before_mm = np.linalg.norm(inhale_mm - exhale_mm, axis=1).mean()
    after_mm = np.linalg.norm(inhale_mm + breathing.field_at(0.1).at(inhale_mm) - exhale_mm, axis=1).mean()
    record_property("error_mm", (before_mm, after_mm))
    assert after_mm < 2.5 < before_mm / 2
