"""The self-test: the whole chain on the sample."""

import slicer
from slicer.ScriptedLoadableModule import ScriptedLoadableModuleTest

from ProtonAcousticDoseLib.logic import ProtonAcousticDoseLogic


class ProtonAcousticDoseTest(ScriptedLoadableModuleTest):
    def setUp(self) -> None:
        slicer.mrmlScene.Clear()

    def test_the_samples_dose_is_recovered_from_its_rf_and_passes(self) -> None:
        logic = ProtonAcousticDoseLogic()
        logic.parameters.uncertainty_percent = 3
        logic.load_sample()
        logic.apply()
        metrics = logic.parameters.metrics
        self.assertEqual(logic.parameters.verification["verdict"], "pass")
        self.assertLess(metrics["rmse_gy"], 0.08 * 2)
        self.assertGreater(metrics["dice_50"], 0.85)
        self.assertAlmostEqual(metrics["structures"]["Prostate"]["evaluated"]["mean_gy"], 2, delta=0.15)
        self.assertAlmostEqual(
            slicer.util.arrayFromVolume(logic.parameters.measured_dose).max(), 2.1, delta=0.35
        )
