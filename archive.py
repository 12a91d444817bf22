"""Builds the archive that Slicer's Extensions Manager takes under "Install from file"."""

import argparse
import json
import re
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent
NAME, SLICER = "ProtonVerify", "Slicer-5.12"
# Each folder, and the one whose contents land among Slicer's scripted modules.
SOURCES = {
    "ProtonAcousticDose": "ProtonAcousticDose",
    "SyntheticCT4D": "SyntheticCT4D",
    "src/protonverify": "src",
    "src/protonverify_slicer": "src",
}
PATTERNS = ("*.py", "*.html", "*.safetensors", "*.svg", "*.toml", "*.ui", "requirements.txt")


def description() -> str:
    stated = dict(re.findall(r'set\(EXTENSION_(\w+) "([^"$]*)"\)', (ROOT / "CMakeLists.txt").read_text()))
    stated["CATEGORY"] = json.loads((ROOT / "Resources" / f"{NAME}.json").read_bytes())["category"]
    return "".join(f"{key.lower()} {value}\n" for key, value in stated.items())


def build_archive(path: Path, macos_revision: str | None = None) -> None:
    top = f"{NAME}/Slicer.app/Contents/Extensions-{macos_revision}/{NAME}" if macos_revision else NAME
    files = {
        f"lib/{SLICER}/qt-scripted-modules/{file.relative_to(ROOT / base).as_posix()}": file
        for folder, base in SOURCES.items()
        for pattern in PATTERNS
        for file in sorted((ROOT / folder).rglob(pattern))
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"{top}/share/{SLICER}/{NAME}.s4ext", description())
        for name, file in {**files, f"share/{SLICER}/LICENSE.txt": ROOT / "LICENSE.txt"}.items():
            archive.write(file, f"{top}/{name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "dist" / f"{NAME}.zip")
    parser.add_argument("--macos-revision", help="needed on macOS: slicer.app.revision in Slicer's console")
    arguments = parser.parse_args()
    build_archive(arguments.out, arguments.macos_revision)
    print(arguments.out)
