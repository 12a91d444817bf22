"""The files in a scan's folder, for code that only moves them and must not load the projectors."""

from pathlib import Path

from protonverify.core.errors import InputError

GEOMETRY_FILE, PROJECTIONS_FILE, SCAN_FILE = "geometry.xml", "projections.mha", "scan.json"


def require_scan_files(folder: Path) -> None:
    for name in (GEOMETRY_FILE, PROJECTIONS_FILE, SCAN_FILE):
        if not (folder / name).is_file():
            raise InputError(f"{folder} holds no {name}; expected the folder of a cone-beam scan.")
