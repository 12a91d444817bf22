from dataclasses import replace

import numpy as np
import pytest

from protonverify.acoustics import leapfrog
from protonverify.acoustics.alignment import Alignment
from protonverify.acoustics.long_waves import Listener, LongWaves
from protonverify.acoustics.probe import Pose, Probe, add_noise
from protonverify.acoustics.solver import FULL_BAND, WaveOperator
from protonverify.acoustics.time_reversal import TimeReversal
from protonverify.acoustics.tissue import Medium
from protonverify.core.grid import Grid
from protonverify.core.sampling import smooth_noise
from protonverify.core.simd import aligned_zeros
from protonverify.core.volume import Volume
from support import ball, gaussian_dose, refused, relative_error

PROBE = Probe(elements=(26, 26), samples=220, box_shape=(30, 27, 29))
BOX = PROBE.box(Pose((0, 0, -18), (0, 0, 1)))


def test_tissues_follow_table_1():
    grid = Grid.centred((1, 1, 7), 1)
    medium = Medium.from_ct(Volume(np.array([[[-1000.0, -201, -199, -51, -49, 99, 101]]]), grid), grid)
    assert medium.sound_speed_m_s.ravel().tolist() == [1500, 1500, 1480, 1480, 1540, 1540, 2000]
    assert medium.pascal_per_gray.ravel()[::2] == pytest.approx([110, 736, 312, 1520])


def test_the_papers_array_is_8_cm_wide_and_tilted_30_degrees_towards_its_aim():
    probe, pose = Probe(), Pose.transperineal((10, 20, 30))
    positions_mm = probe.element_positions_mm(pose)
    assert positions_mm.shape == (4096, 3)
    assert np.ptp(positions_mm[:, 0]) + probe.pitch_mm == pytest.approx(80)
    assert (10, 20, 30) - positions_mm.mean(axis=0) == pytest.approx(70 * np.array([0, -0.5, 0.75**0.5]))
    assert probe.gain(np.array([250e3, 500e3, 750e3])) == pytest.approx([0.5, 1, 0.5])


def test_ac_coupling_and_a_long_pulse_weaken_the_bands_that_they_should():
    frequency_hz, plain = np.array([0, 100e3, 1e6]), Probe(bandwidth_percent=np.inf)
    assert replace(plain, high_pass_hz=100e3).gain(frequency_hz) == pytest.approx([0, 0.5**0.5, 1], abs=1e-3)
    times_s = np.arange(-400, 401) * 1e-7
    pulse = 0.5 ** (2 * times_s / 4e-6) ** 2
    spectrum = np.cos(2 * np.pi * np.outer(frequency_hz, times_s)) @ pulse / pulse.sum()
    assert replace(plain, pulse_s=4e-6).gain(frequency_hz) == pytest.approx(spectrum, abs=1e-4)


def test_noise_has_the_stated_snr():
    rf = np.sin(np.arange(10**5, dtype=np.float32))
    assert relative_error(add_noise(rf, 20, np.random.default_rng(0)), rf) == pytest.approx(0.1, rel=0.01)


def plain_leapfrog(fields, medium, damping, shape, viscosity, sensors, steps):
    """The kernel's scheme, one whole array at a time."""
    strides, padding = (shape[1] * shape[2], shape[2], 1), len(FULL_BAND.stencil) * shape[1] * shape[2]
    live = np.zeros(shape.prod(), bool)
    live[padding:-padding] = True
    positions = np.indices(shape).reshape(3, -1)
    pressure, elastic, velocity, parts = (
        fields[0],
        fields[1],
        np.zeros((3, len(live))),
        np.zeros((3, len(live))),
    )

    def derivative(values, stride):
        return sum(
            weight * (np.roll(values, -(tap + 1) * stride) - np.roll(values, tap * stride))
            for tap, weight in enumerate(FULL_BAND.stencil)
        )

    traces = []
    for _ in range(steps):
        drop = medium[2] * elastic
        for axis, stride in enumerate(strides):
            on_pressure, on_velocity = damping[:, axis, positions[axis]]
            push = derivative(pressure, stride) / (medium[0] + np.roll(medium[0], -stride))
            velocity[axis] = live * on_velocity * (on_velocity * velocity[axis] - push)
            squeeze = medium[1] * np.roll(derivative(velocity[axis], stride), stride)
            part = on_pressure * (on_pressure * parts[axis] - squeeze)
            drop, parts[axis] = drop + parts[axis] - part, part
        elastic = live * (elastic - drop)
        pressure = live * (elastic - viscosity * medium[2] * drop)
        traces.append(pressure[sensors])
    return traces


@pytest.mark.parametrize("threaded", [True, False])
def test_the_kernel_equals_its_numpy_twin(threaded):
    rng, shape, steps = np.random.default_rng(0), np.array([75, 13, 48]), 11
    fields, medium = aligned_zeros(8, shape.prod()), aligned_zeros(3, shape.prod())
    fields[:2].reshape(2, *shape)[:, 6:-6] = rng.standard_normal(shape - (12, 0, 0))
    medium[:] = rng.uniform((1, 0.1, 0), (2, 0.2, 0.02), (shape.prod(), 3)).T
    damping = np.ones((2, 3, 75), np.float32)
    damping[:, :, :9] = damping[:, :, 44:] = 0.9
    sensors = 12 * shape[1] * shape[2] + np.arange(shape[1] * shape[2])
    expected = plain_leapfrog(fields.copy(), medium, damping, shape, 0.7, sensors, steps)
    traces = np.empty((steps, len(sensors)), np.float32)
    leapfrog.propagate(
        FULL_BAND.stencil,
        fields,
        medium,
        damping,
        shape,
        0.7,
        np.full(steps, 69),
        sensors,
        traces,
        False,
        threaded,
    )
    assert relative_error(traces, expected) < 1e-5


@pytest.fixture(scope="module")
def medium():
    return Medium.from_labels(
        BOX, np.where(ball(BOX, 6, (7, 6, 6)), 3, np.where(ball(BOX, 9, (-8, 0, -3)), 1, 2))
    )


@pytest.mark.parametrize("probe", [PROBE, replace(PROBE, elements=(15, 40), pitch_mm=0.7)])
def test_the_adjoint_is_the_transpose(medium, probe):
    rng, waves = np.random.default_rng(0), WaveOperator(medium, probe)
    source = medium.wave_source_pa(rng.standard_normal(BOX.shape))
    rf = waves.forward(source)
    other = rf + waves.forward(medium.wave_source_pa(rng.standard_normal(BOX.shape)))
    assert np.sum(waves.adjoint(other) * source, dtype=float) == pytest.approx(np.sum(rf * other), rel=2e-3)


def test_a_long_run_through_bone_dies_away(medium):
    source = np.random.default_rng(0).standard_normal(BOX.shape)
    rf = WaveOperator(medium, replace(PROBE, samples=2000)).forward(source)
    assert np.abs(rf[:, -200:]).max() < 0.01 * np.abs(rf).max()


WIDE = Probe(elements=(44, 44), samples=330, box_shape=(60, 52, 52))
POSE, LISTENER = Pose((0, 0, -37), (0, 0, 1)), Listener(WIDE)
DOSE = gaussian_dose(WIDE.box(POSE), (3, -5, -2), sigma_mm=11)
COARSE_DOSE = gaussian_dose(LISTENER.probe.box(POSE), (3, -5, -2), sigma_mm=11)


def marbled(offset_mm=(0, 0, 0)):
    """Fat in soft tissue."""
    grid = Grid.centred((90,) * 3, 1)
    ct = Volume(100 * smooth_noise(grid, 7, np.random.default_rng(0)).clip(max=0), grid)
    return Medium.from_ct(ct.shifted(np.array(offset_mm)), WIDE.box(POSE))


def heard(medium, snr_db=20):
    rf = WaveOperator(medium, WIDE).forward(medium.wave_source_pa(DOSE.values))
    return LISTENER.binned(add_noise(rf, snr_db, np.random.default_rng(0)))


@pytest.fixture(scope="module")
def waves():
    return LongWaves(marbled().averaged(COARSE_DOSE.grid), LISTENER)


@pytest.fixture(scope="module")
def binned():
    return heard(marbled())


def test_the_coarse_model_gives_the_full_ones_long_waves(waves, binned):
    band = LISTENER.weighting(1.0 * (LISTENER.frequency_hz < 100e3))
    predicted = waves.forward(waves.medium.wave_source_pa(COARSE_DOSE.values))
    assert relative_error(predicted @ band, binned @ LISTENER.to_signals @ band) < 0.05


def test_aligning_finds_where_the_anatomy_has_gone(waves):
    signals, band = (
        heard(marbled((1, -1.5, 0))) @ LISTENER.to_signals,
        LISTENER.weighting(LISTENER.frequency_hz),
    )
    predicted = waves.forward(waves.medium.wave_source_pa(COARSE_DOSE.values))
    alignment = Alignment(LISTENER).improved(signals, predicted @ band, band, steps=8)
    assert alignment.offset_mm == pytest.approx((1, -1.5, 0), abs=0.45)
    assert relative_error(alignment.applied(signals) @ band, predicted @ band) < 0.6 * relative_error(
        signals @ band, predicted @ band
    )


def test_only_a_small_offset_is_put_down_to_the_tissue_map():
    small, large = (Alignment(LISTENER, np.array([0, mm, 0, 0, 0, 0])).map_error_mm[1] for mm in (0.8, 3))
    assert (small, large) == pytest.approx((0.8, 0), abs=0.03)


def test_time_reversal_improves_with_iterations_and_a_smooth_dose_more(waves, binned):
    reversal, true_gy = TimeReversal(waves, binned), COARSE_DOSE.values
    _, smooth_gy = reversal.smooth_doses_gy()
    (once_pa, _), (often_pa, residuals) = map(reversal.pressure_pa, (1, 10))
    once, often = (relative_error(one / waves.medium.pascal_per_gray, true_gy) for one in (once_pa, often_pa))
    assert relative_error(smooth_gy, true_gy) < 0.5 * often < 0.5 * once
    assert residuals == sorted(residuals, reverse=True)


def test_only_the_true_anatomy_explains_the_rf(waves, binned):
    assert TimeReversal(waves, binned).fit(COARSE_DOSE.values / 3, waves) == pytest.approx((3, 1), rel=0.04)
    assert TimeReversal(waves, heard(marbled((0, 0, 6)))).fit(COARSE_DOSE.values, waves)[1] < 0.5


def test_noise_alone_is_refused(waves, binned):
    with refused("no signal above its noise"):
        TimeReversal(waves, np.random.default_rng(0).standard_normal(binned.shape, np.float32))
