import numpy as np
import pytest
from scipy import fft
from scipy.special import erfc

from protonverify.acoustics.kspace import kspace_pressure
from protonverify.acoustics.probe import Pose, Probe
from protonverify.acoustics.solver import WaveOperator
from protonverify.acoustics.tissue import Medium
from protonverify.core.sampling import smooth_noise
from protonverify.peers.kwave import kwave_pressure
from support import ball, filled, gaussian_dose, need_peer, relative_error

FAT, SOFT_TISSUE, BONE = 1, 2, 3


def fast_pressure(source_pa, medium, probe):
    return WaveOperator(medium, probe).forward(source_pa)


@pytest.mark.parametrize(
    ("solve", "elements"),
    [
        (fast_pressure, {"elements": (24, 24)}),
        (fast_pressure, {"elements": (9, 14), "pitch_mm": 1.9}),
        (kspace_pressure, {"elements": (24, 24)}),
    ],
    ids=["fast", "between voxels", "kspace"],
)
def test_a_heated_sphere_gives_the_analytic_n_wave(record_property, solve, elements):
    """p(r, t) = (r - ct) p0(|r - ct|) / 2r, and each frequency decays at 1 dB/cm/MHz."""
    probe = Probe(**elements, samples=300, box_shape=(48, 40, 40))
    pose, speed_mm_s = Pose((0, 0, -32), (0, 0, 1)), 1540e3
    box = probe.box(pose)

    def sphere_pa(radius_mm):
        return erfc((radius_mm - 10) / 1.8) / 2

    source_pa = filled(box, lambda x, y, z: sphere_pa(np.sqrt(x**2 + y**2 + z**2)))
    medium = Medium.from_labels(box, np.full(box.shape, SOFT_TISSUE))
    found = probe.filtered(solve(source_pa, medium, probe.unfiltered))

    distance_mm, count = np.linalg.norm(probe.element_positions_mm(pose), axis=1)[:, None], 2048
    ahead_mm = distance_mm - speed_mm_s * np.arange(count) / probe.sampling_rate_hz
    frequency_hz = fft.rfftfreq(count, 1 / probe.sampling_rate_hz)
    passed = 0.5 ** ((frequency_hz - 500e3) / 250e3) ** 2 * 10 ** (
        -frequency_hz / 1e6 * distance_mm / 10 / 20
    )
    expected = fft.irfft(fft.rfft(ahead_mm * sphere_pa(abs(ahead_mm)) / (2 * distance_mm)) * passed)
    error = relative_error(found, expected[:, : probe.samples])
    record_property("error_percent", 100 * error)
    assert error < 0.025


def test_rf_through_fat_gas_and_bone_is_within_5_percent_of_kwave_at_a_quarter_step(record_property):
    need_peer("kwave")
    probe = Probe(elements=(24, 24), samples=260, box_shape=(44, 36, 36))
    box = probe.box(Pose((0, 0, -27), (0, 0, 1)))
    labels = np.where(smooth_noise(box, 14, np.random.default_rng(11)) > 0.4, FAT, SOFT_TISSUE)
    labels[ball(box, 8, (8, -7, 6))] = BONE
    labels[ball(box, 5, (-8, 8, -10))] = 0
    medium = Medium.from_labels(box, labels)
    source_pa = medium.wave_source_pa(gaussian_dose(box, (0, 0, 4), sigma_mm=8).values)
    expected = probe.filtered(kwave_pressure(source_pa, medium, probe.unfiltered, substeps=4, pml_voxels=10))
    fast, kspace = (
        fast_pressure(source_pa, medium, probe),
        probe.filtered(kspace_pressure(source_pa, medium, probe.unfiltered)),
    )
    errors = [relative_error(one, expected) for one in (fast, kspace)]
    record_property("error_percent of fast and kspace", 100 * np.array(errors))
    assert max(errors) < 0.05
