"""Running abreast as a user would, in a folder of its own."""

import json
import os
import subprocess
import sys


def abreast(*arguments, folder, environment=None):
    """Its JSON. The cache is in the folder too, so a new folder is a first run."""
    result = subprocess.run(
        [sys.executable, "-m", "abreast", *map(str, arguments), "--json"],
        cwd=folder,
        env=os.environ | {"ABREAST_CACHE": os.path.join(folder, "cache")} | (environment or {}),
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise SystemExit(result.stderr)
    return json.loads(result.stdout)


def last_event(run, kind):
    with open(os.path.join(run, "events.jsonl")) as lines:
        return [event for event in map(json.loads, lines) if event["event"] == kind][-1]
