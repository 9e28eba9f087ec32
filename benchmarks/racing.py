"""Timing training programs from outside, in short turns, so that a machine's moods fall on all alike.

Each program writes its steps to run/events.jsonl as abreast does. All stay alive and warm, and all but the
one whose turn it is are stopped by a signal.
"""

import contextlib
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

WARM_UP_REPORTS = 3
POLL_SECONDS = 0.25


class Runner:
    def __init__(self, command, environment):
        self._folder = tempfile.TemporaryDirectory()
        self.run, self._log = Path(self._folder.name, "run"), Path(self._folder.name, "log")
        self._began, self.peak_memory = time.time(), 0
        with self._log.open("w") as log:
            self._process = psutil.Popen(
                [*map(str, command)],
                cwd=self._folder.name,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # a group with a stopped member is hung up on when its parent leaves
            )

    def events(self, kind):
        path = self.run / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def said(self):
        return self._log.read_text()

    def seconds_until(self, condition, kind="stepped"):
        """From its start to the first such event. It is waited for."""
        while not (found := [event for event in self.events(kind) if condition(event)]):
            self._wait()
        return found[0]["time"] - self._began

    def warm_up(self):
        while len(self.events("stepped")) < WARM_UP_REPORTS:
            self._wait()

    def lap(self, seconds):
        """Images a second over whole steps. The one that was interrupted is left out."""
        for process in reversed(self._family()):
            process.resume()
        began = time.time()
        while True:
            self._wait()
            steps = [event for event in self.events("stepped") if event["time"] > began + POLL_SECONDS]
            if len(steps) > 2 and (taken := steps[-1]["time"] - steps[0]["time"]) >= seconds:
                return (steps[-1]["images"] - steps[0]["images"]) / taken

    def pause(self):
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    def close(self):
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._folder.cleanup()

    def _family(self):
        """The parent first."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return [self._process, *self._process.children(recursive=True)]
        return []

    def _wait(self):
        if self._process.poll() is not None:
            raise SystemExit(f"{' '.join(self._process.args)} has ended:\n{self.said()[-3000:]}")
        self.peak_memory = max(self.peak_memory, sum(map(_memory, self._family())))
        time.sleep(POLL_SECONDS)


def _memory(process):
    """Its peak so far, without the pages of files, which are shared and which the system can take back."""
    with contextlib.suppress(OSError, KeyError):
        sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path(f"/proc/{process.pid}/status").read_text()))
        return 1024 * (int(sizes["VmHWM"]) - int(sizes["RssFile"]))
    return 0


class Race(contextlib.ExitStack):
    """A GPU cannot hold all runners at once, so without `in_turns` each runs its laps as it enters."""

    def __init__(self, laps, seconds, in_turns=True):
        super().__init__()
        self._laps, self._seconds, self._in_turns = laps, seconds, in_turns
        self.runners, self.speeds, self.first_steps = {}, {}, {}

    def enter(self, name, command, environment, on_leaving=lambda runner: None):
        runner = self.runners[name] = Runner(command, environment)
        self.callback(runner.close)
        self.first_steps[name] = runner.seconds_until(lambda _: True)
        runner.warm_up()
        self.speeds[name] = [] if self._in_turns else [runner.lap(self._seconds) for _ in range(self._laps)]
        on_leaving(runner)
        runner.pause() if self._in_turns else runner.close()

    def run(self):
        for _ in range(self._laps * self._in_turns):
            for name, runner in self.runners.items():
                self.speeds[name].append(runner.lap(self._seconds))
                runner.pause()

    def fastest(self, names):
        return max(names, key=lambda name: statistics.median(self.speeds[name]))

    def ratios(self, name, other):
        """Round by round."""
        return [ours / theirs for ours, theirs in zip(self.speeds[name], self.speeds[other], strict=True)]


def spread(values, form=".2f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def meets(text, value, least=0.0, most=float("inf")):
    """Prints a result with its target."""
    met = least <= value <= most
    target = f"at least {least:g}" if least else f"at most {most:g}"
    print(f"  {text}; the target is {target}{'' if met else ': MISSED'}", flush=True)
    return met
