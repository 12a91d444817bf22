"""Runs both self-tests in the application: Slicer --python-script Testing/extension/run_in_slicer.py"""

import sys
from pathlib import Path

import slicer
import slicer.testing

ROOT, status = Path(__file__).parents[2], 1
try:
    for name in ("ProtonAcousticDose", "SyntheticCT4D"):
        slicer.testing.runUnitTest(str(ROOT / name), name)
    status = 0
finally:
    print("The self-tests", "failed." if status else "passed.", file=sys.__stdout__)
    slicer.util.exit(status)
