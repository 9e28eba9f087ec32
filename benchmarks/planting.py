"""The environment in which a command meets the faults of faults/sitecustomize.py."""

import os
from pathlib import Path


def planted(faults: str) -> dict[str, str]:
    folders = [str(Path(__file__).absolute().with_name("faults")), os.environ.get("PYTHONPATH", "")]
    return {"FAULTS": faults, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
