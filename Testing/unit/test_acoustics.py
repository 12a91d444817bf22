from dataclasses import replace

import numpy as np
import pytest

from protonverify.acoustics import leapfrog
from protonverify.acoustics.probe import Pose, Probe, add_noise
from protonverify.acoustics.solver import WaveOperator
from protonverify.acoustics.time_reversal import TimeReversal
from protonverify.acoustics.tissue import Medium
from protonverify.core.grid import Grid
from protonverify.core.simd import aligned_zeros
from protonverify.core.volume import Volume
from support import ball, refused, relative_error

PROBE = Probe(elements_across=26, samples=220, box_shape=(30, 27, 29))
BOX = PROBE.box(Pose((0, 0, -18), (0, 0, 1)))


def test_tissues_follow_table_1():
    grid = Grid.centred((1, 1, 7), 1)
    medium = Medium.from_ct(Volume(np.array([[[-1000.0, -201, -199, -51, -49, 99, 101]]]), grid), grid)
    assert medium.map_of("sound_speed_m_s").ravel().tolist() == [1500, 1500, 1480, 1480, 1540, 1540, 2000]
    assert medium.pascal_per_gray.ravel()[::2] == pytest.approx([110, 736, 312, 1520])


def test_the_papers_array_is_8_cm_wide_and_tilted_30_degrees_towards_its_aim():
    probe, pose = Probe(), Pose.transperineal((10, 20, 30))
    positions_mm = probe.element_positions_mm(pose)
    assert positions_mm.shape == (4096, 3)
    assert np.ptp(positions_mm[:, 0]) + probe.pitch_mm == pytest.approx(80)
    assert (10, 20, 30) - positions_mm.mean(axis=0) == pytest.approx(70 * np.array([0, -0.5, 0.75**0.5]))
    assert probe.gain(np.array([250e3, 500e3, 750e3])) == pytest.approx([0.5, 1, 0.5])


def test_noise_has_the_stated_snr():
    rf = np.sin(np.arange(10**5, dtype=np.float32))
    assert relative_error(add_noise(rf, 20, np.random.default_rng(0)), rf) == pytest.approx(0.1, rel=0.01)


def plain_leapfrog(fields, medium, damping, shape, viscosity, sensors, steps):
    """The kernel's scheme, one whole array at a time."""
    strides, padding = (shape[1] * shape[2], shape[2], 1), leapfrog.REACH * shape[1] * shape[2]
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
            for tap, weight in enumerate(leapfrog.STENCIL)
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


def test_the_kernel_equals_its_numpy_twin():
    rng, shape, steps = np.random.default_rng(0), np.array([45, 13, 48]), 11
    fields, medium = aligned_zeros(8, shape.prod()), aligned_zeros(3, shape.prod())
    fields[:2].reshape(2, *shape)[:, 6:-6] = rng.standard_normal(shape - (12, 0, 0))
    medium[:] = rng.uniform((1, 0.1, 0), (2, 0.2, 0.02), (shape.prod(), 3)).T
    damping = np.ones((2, 3, 48), np.float32)
    damping[:, :, :9] = damping[:, :, -4:] = 0.9
    sensors = 12 * shape[1] * shape[2] + np.arange(shape[1] * shape[2])
    expected = plain_leapfrog(fields.copy(), medium, damping, shape, 0.7, sensors, steps)
    traces = np.empty((steps, len(sensors)), np.float32)
    leapfrog.propagate(fields, medium, damping, shape, 0.7, np.full(steps, 39), sensors, traces, False)
    assert relative_error(traces, expected) < 1e-5


@pytest.fixture(scope="module")
def medium():
    return Medium(BOX, np.where(ball(BOX, 6, (7, 6, 6)), 3, np.where(ball(BOX, 9, (-8, 0, -3)), 1, 2)))


def test_the_adjoint_is_the_transpose(medium):
    rng, waves = np.random.default_rng(0), WaveOperator(medium, PROBE)
    source = medium.wave_source_pa(rng.standard_normal(BOX.shape))
    rf = waves.forward(source)
    other = rf + waves.forward(medium.wave_source_pa(rng.standard_normal(BOX.shape)))
    assert np.sum(waves.adjoint(other) * source, dtype=float) == pytest.approx(np.sum(rf * other), rel=2e-3)


def test_a_long_run_through_bone_dies_away(medium):
    source = np.random.default_rng(0).standard_normal(BOX.shape)
    rf = WaveOperator(medium, replace(PROBE, samples=2000)).forward(source)
    assert np.abs(rf[:, -200:]).max() < 0.01 * np.abs(rf).max()


@pytest.fixture(scope="module")
def source_and_rf(medium):
    source = medium.wave_source_pa(ball(BOX, 4, (3, -5, -2)))
    return source, add_noise(WaveOperator(medium, PROBE).forward(source), 20, np.random.default_rng(0))


def test_time_reversal_finds_a_source_and_improves_with_iterations(medium, source_and_rf):
    source, rf = source_and_rf
    once, often = (TimeReversal(medium, PROBE).reverse(rf, count) for count in (1, 10))
    brightest_mm = BOX.points_mm(often.pressure_pa > 0.6 * often.pressure_pa.max()).mean(axis=0)
    assert brightest_mm == pytest.approx((3, -5, -2), abs=1)
    assert relative_error(often.pressure_pa, source) < relative_error(once.pressure_pa, source) - 0.03
    assert often.residuals == sorted(often.residuals, reverse=True)


def test_only_the_true_source_explains_the_rf(medium, source_and_rf):
    (source, rf), reversal = source_and_rf, TimeReversal(medium, PROBE)
    assert reversal.fit(source / 3, rf) == pytest.approx((3, 1), rel=0.02)
    assert reversal.fit(np.roll(source, 5, axis=0), rf)[1] < 0.5


def test_noise_alone_is_refused(medium):
    with refused("no signal above its noise"):
        TimeReversal(medium, PROBE).reverse(np.random.default_rng(0).standard_normal((26**2, 220)), 4)
