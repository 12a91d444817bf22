import numpy as np
import pytest

from protonverify.core.grid import Grid
from protonverify.core.structures import body_mask, centroid_mm, lung_mask
from protonverify.core.volume import PhaseSeries, Volume
from protonverify.motion.breathing import Breathing
from protonverify.motion.field import Field
from protonverify.motion.registration import REGISTRATION_VOXEL_MM
from protonverify.phantoms.changes import changed_thorax
from protonverify.phantoms.pelvis import PROSTATE, male_pelvis
from protonverify.phantoms.thorax import TUMOUR, thorax
from support import ball, refused, water_cube

GRID = Grid.centred((30, 34, 38), 3)


def cubic_cm(mask):
    return np.count_nonzero(mask.values >= 0.5) * mask.grid.voxel_cc


def test_a_field_pulls_values_back_and_its_jacobian_is_the_change_of_volume():
    stretch = Field(0.25 * np.array(np.broadcast_arrays(*GRID.coordinates_mm())), GRID)
    sphere = Volume(ball(GRID, 25, (10, 0, 0)), GRID)
    assert centroid_mm(stretch.warp(sphere)) == pytest.approx((8, 0, 0), abs=0.3)
    assert cubic_cm(sphere) / cubic_cm(stretch.warp(sphere)) == pytest.approx(1.25**3, rel=0.04)
    assert stretch.jacobian().values == pytest.approx(1.25**3, rel=1e-4)


def test_a_field_and_its_inverse_cancel():
    field = Field.random(GRID, 4, 50, np.random.default_rng(0))
    inverse = field.inverse()
    assert np.abs((inverse + inverse.carry(field)).shift_mm).max() < 0.05


@pytest.fixture(scope="module")
def chest():
    return thorax(2)


@pytest.fixture(scope="module")
def breathing(chest):
    return Breathing.invented(chest.ct, 14, np.random.default_rng(0))


def test_the_pelvis_is_seeded_and_lifelike():
    phantom = male_pelvis(1)
    assert np.array_equal(phantom.ct.values, male_pelvis(1).ct.values)
    assert np.abs(phantom.ct.values - male_pelvis(2).ct.values).mean() > 10
    prostate, bladder, rectum = map(phantom.structures.find, (PROSTATE, "Bladder", "Rectum"))
    assert 20 < cubic_cm(prostate) < 100
    assert centroid_mm(bladder)[2] > centroid_mm(prostate)[2]
    assert centroid_mm(rectum)[1] > centroid_mm(prostate)[1]
    assert phantom.ct.values[rectum.values >= 0.5].min() < -700
    gas, fat, soft, bone = np.bincount(
        np.digitize(phantom.ct.values[body_mask(phantom.ct.values)], (-200, -50, 100))
    )
    assert gas < bone < min(fat, soft)
    assert bone > 0.04 * (fat + soft)


def test_the_thorax_is_lifelike(chest):
    lungs = lung_mask(chest.ct.values)
    assert 2000 < cubic_cm(chest.ct.with_values(lungs)) < 6000
    assert -880 < np.median(chest.ct.values[lungs]) < -680
    assert centroid_mm(chest.structures.find("Heart"))[0] > 0  # on the patient's left
    assert chest.ct.values[chest.structures.find(TUMOUR).values >= 0.5].mean() > -100
    assert chest.structures.find("Oesophagus").values.any()


def test_lungs_fill_on_inhaling_and_keep_their_mass(chest, breathing):
    inhale, exhale = (breathing.anatomy(phase, 1, chest.ct.grid).values for phase in (0, 0.5))
    assert exhale == pytest.approx(chest.ct.values, abs=0.5)
    assert 1.05 < lung_mask(inhale).sum() / lung_mask(exhale).sum() < 1.3
    assert (inhale + 1000)[lung_mask(inhale)].sum() == pytest.approx(
        (exhale + 1000)[lung_mask(exhale)].sum(), rel=0.05
    )


def test_registration_recovers_a_known_breath(chest, breathing):
    found = Breathing.registered(breathing.series(2, chest.ct.grid))
    points_mm = chest.ct.grid.points_mm(lung_mask(chest.ct.values))[::50]
    true_mm = breathing.field_at(0).at(points_mm)
    assert np.linalg.norm(true_mm, axis=1).mean() > 4
    assert (
        np.linalg.norm(found.field_at(0).at(points_mm) - true_mm, axis=1).mean() < REGISTRATION_VOXEL_MM / 2
    )


def test_the_day_differs_from_planning(chest):
    today = changed_thorax(chest.ct, chest.structures.find(TUMOUR), np.random.default_rng(0))
    assert 20 < np.abs(today.values - chest.ct.values)[body_mask(chest.ct.values)].mean() < 150


def test_what_cannot_breathe_is_refused():
    with refused("no lungs"):
        Breathing.invented(water_cube(), 10, np.random.default_rng(0))
    with refused("nothing but air"):
        Breathing.registered(PhaseSeries.evenly_spaced([Volume(np.full(GRID.shape, -1000.0), GRID)] * 2))
