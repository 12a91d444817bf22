"""Runs several commands in one process for another program, and reports to it in JSON lines.

Each line is {"stage": name, "done": n, "total": n}, {"outcome": ...} or {"error": message}.
"""

import json
import sys
from pathlib import Path
from typing import Any

from protonverify.cli.arguments import build_parser
from protonverify.cli.main import execute
from protonverify.core.errors import InputError
from protonverify.core.progress import listening


def run_batch(commands_file: str, events_file: str) -> None:
    """`commands_file` holds a JSON list with the words of each command."""

    def report(**event: Any) -> None:
        with Path(events_file).open("a") as file:
            print(json.dumps(event), file=file)

    commands = list(map(build_parser().parse_args, json.loads(Path(commands_file).read_bytes())))
    try:
        with listening(lambda name, done, total: report(stage=name, done=done, total=total)):
            for arguments in commands:
                report(outcome=execute(arguments))
    except (InputError, OSError, MemoryError) as error:
        report(error=str(error) or "The computer ran out of memory.")
        sys.exit(2)
