"""Commands running in a child process, watched from Slicer's event loop."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import protonverify

_WORKER = (
    "import sys; sys.path[0] = sys.argv.pop(); "
    "from protonverify.cli.batch import run_batch; run_batch(*sys.argv[1:])"
)


@dataclass(frozen=True)
class Command:
    words: list[str]
    typical_s: float


class Job:
    """`state` is running, finished, failed (see `error`) or cancelled. Progress comes through a file."""

    def __init__(self, commands: list[Command], folder: Path) -> None:
        self.state, self.error, self.stage = "running", "", "Starting"
        self.outcomes: list[dict[str, Any]] = []
        self._typical_s = [command.typical_s for command in commands]
        self._events, self._log, self._bytes_read = folder / "events.jsonl", folder / "log.txt", 0
        self._start = self._step_start = time.monotonic()
        self._stage_starts: dict[str, float] = {}
        self._stage_end = 0.0
        self._events.touch()
        (folder / "commands.json").write_text(json.dumps([command.words for command in commands]))
        paths = (folder / "commands.json", self._events, Path(protonverify.__file__).parents[1])
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [shutil.which("PythonSlicer") or sys.executable, "-c", _WORKER, *map(str, paths)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # The worker's own temporary files hold patient data too, and go with the folder.
                env={**os.environ, "TMPDIR": str(folder)},
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            )

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def seconds_left(self) -> float:
        """From typical times, until the pace of a stage or of the finished commands says more."""
        now, done = time.monotonic(), min(len(self.outcomes), len(self._typical_s) - 1)
        slowness = (self._step_start - self._start + 20) / (sum(self._typical_s[:done]) + 20)
        in_step_s = now - self._step_start
        this_step_s = max(
            slowness * self._typical_s[done] - in_step_s, self._stage_end - now, 0.15 * in_step_s
        )
        return this_step_s + slowness * sum(self._typical_s[done + 1 :])

    @property
    def share_done(self) -> float:
        elapsed_s = time.monotonic() - self._start
        return elapsed_s / (elapsed_s + self.seconds_left)

    def poll(self) -> None:
        status = self._process.poll()
        unread = self._events.read_bytes()[self._bytes_read :]
        whole_lines = unread[: unread.rfind(b"\n") + 1]
        self._bytes_read += len(whole_lines)
        for line in whole_lines.splitlines():
            self._hear(json.loads(line))
        if status is None:
            return
        self.state = "finished" if len(self.outcomes) == len(self._typical_s) else "failed"
        if self.state == "failed" and not self.error:
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            cause = last_line or "The computer may have run out of memory."
            self.error = f"The calculation stopped during '{self.stage}' with status {status}. {cause}"

    def _hear(self, event: dict[str, Any]) -> None:
        now = time.monotonic()
        match event:
            case {"stage": name, "done": done, "total": total}:
                since = self._stage_starts.setdefault(name, now)
                if done == total:
                    del self._stage_starts[name]
                elif done:
                    self._stage_end = now + (now - since) * (total - done) / done
                self.stage = next(iter(self._stage_starts), self.stage)
            case {"outcome": outcome}:
                self.outcomes.append(outcome)
                self._step_start = now
            case {"error": message}:
                self.error = message

    def cancel(self) -> None:
        """Ends the whole family: PythonSlicer is only a launcher, and engines are children of the worker."""
        if self._process.poll() is None:
            if sys.platform == "win32":
                subprocess.run(
                    ["taskkill", "/F", "/T", "/PID", str(self.pid)], creationflags=subprocess.CREATE_NO_WINDOW
                )
            else:
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()
        self.state = "cancelled"
