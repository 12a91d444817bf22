import sys

import numba
import numpy as np
import pytest

from protonverify.core.sampling import resample_averaging, resample_mask
from protonverify.io.volumes import read_ct, read_structures
from protonverify.metrics.gamma import GammaCriterion, gamma_index, pass_percent
from protonverify.peers.mcsquare import mcsquare_dose, mcsquare_files
from protonverify.workflows.dose import PlanSettings, Site, make_plan
from support import dose_of, need_peer, real_data


@pytest.mark.skipif(sys.platform != "linux", reason="only MCsquare's Linux build is run")
@pytest.mark.parametrize(("voxel_mm", "histories"), [(3, 3e6), pytest.param(2, 2e7, marks=pytest.mark.slow)])
def test_a_lung_plan_agrees_with_mcsquare(voxel_mm, histories, record_property):
    need_peer("mcsquare")
    ct, files = read_ct(real_data("thorax/test/4dlung-113.nii.gz")), mcsquare_files()
    ct = resample_averaging(ct, ct.grid.with_spacing(voxel_mm), None)
    ct, site = ct.with_values(np.rint(ct.values)), Site.read(*files)
    structures = read_structures(real_data("thorax/test/4dlung-113.rtstruct.dcm")).without_outline()
    plan = make_plan(ct, structures, PlanSettings("Tumor_c40", (90, 130, 170)), site)
    theirs, _ = mcsquare_dose(plan, ct, *files, int(histories), numba.get_num_threads())
    target, scores = resample_mask(structures.find("Tumor_c40"), ct.grid), {}
    body = ct.values > -950  # MCsquare also reports dose in the air around the patient
    for engine in ("monte-carlo", "pencil"):
        ours = dose_of(plan, ct, ct.grid, site, engine=engine)
        passed = pass_percent(gamma_index(theirs, ours, GammaCriterion(2, 2), body))
        scores[engine] = passed, float(ours.values[target].mean() / theirs.values[target].mean())
    record_property("noise_percent, (gamma_percent, target_ratio)", (theirs.noise_percent, scores))
    assert scores["monte-carlo"][0] >= 97
    assert scores["monte-carlo"][1] == pytest.approx(1, abs=0.015)
