import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
# Without `site`, the checkout's editable installation is not on the path.
SELF_TEST = """
import sys, unittest, host, protonverify
assert protonverify.__file__.startswith(sys.argv[1])
passed = unittest.main(sys.argv[2], argv=["self-test"], exit=False).result
assert passed.wasSuccessful() and passed.testsRun
assert not {"torch", "numba"} & set(sys.modules)
"""


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Extensions é")
    subprocess.run([sys.executable, ROOT / "archive.py", "--out", folder / "a.zip"], check=True)
    zipfile.ZipFile(folder / "a.zip").extractall(folder)
    assert (
        "category Radiotherapy" in (folder / "ProtonVerify/share/Slicer-5.12/ProtonVerify.s4ext").read_text()
    )
    return folder / "ProtonVerify/lib/Slicer-5.12/qt-scripted-modules"


def test_slicer_finds_just_the_two_modules(modules):
    assert sorted(path.stem for path in modules.glob("*.py")) == ["ProtonAcousticDose", "SyntheticCT4D"]


@pytest.mark.parametrize("name", ["ProtonAcousticDose", "SyntheticCT4D"])
def test_the_self_test_passes_from_the_unpacked_archive(modules, name):
    path = os.pathsep.join(map(str, [modules, HERE, *(one for one in sys.path if one.endswith("-packages"))]))
    command = [sys.executable, "-S", "-c", SELF_TEST, modules, name]
    subprocess.run(command, cwd=modules.parent, env={**os.environ, "PYTHONPATH": path}, check=True)


@pytest.mark.parametrize("n", range(2))
def test_the_manuals_scripts_run(n, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "slicer.md").read_text(), re.DOTALL)[n]
    exec(script, {})
    assert re.search(r"\d+\.\d%", capsys.readouterr().out)
