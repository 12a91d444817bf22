from argparse import Namespace
from typing import Any

from protonverify.io.output import new_file
from protonverify.io.volumes import read_volume, write_volume
from protonverify.workflows.describe import describe, describe_volume


def info(arguments: Namespace) -> dict[str, Any]:
    return describe(arguments.path)


def convert(arguments: Namespace) -> dict[str, Any]:
    with new_file(arguments.destination, arguments.overwrite) as path:
        volume = read_volume(arguments.source)
        write_volume(path, volume)
    return describe_volume(volume)
