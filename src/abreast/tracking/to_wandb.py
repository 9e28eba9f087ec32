"""A run in Weights & Biases."""

import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from abreast.tracking.tracker import PROJECT, Ending, Point, Tracked

# It would describe the relay and not the training, and ask a cloud's metadata service about the machine.
_ONLY_WHAT_IS_SENT = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class Wandb:
    def __init__(self, folder: Path, earlier: Tracked) -> None:
        project = os.environ.get("WANDB_PROJECT") or earlier.home or PROJECT
        self.tracked = Tracked(earlier.tracker, earlier.id or uuid.uuid4().hex[:12], project)
        self._run = wandb.init(
            id=self.tracked.id,
            project=project,
            name=os.environ.get("WANDB_NAME") or folder.name,
            dir=os.environ.get("WANDB_DIR") or folder,
            resume="allow",
            settings=dict(_ONLY_WHAT_IS_SENT),
        )
        # Its own step counts points. It can only rise, and ours goes back after a fault.
        self._run.define_metric("*", step_metric="step")
        self.received = self._run.step  # offline it is 0, so that the newest folder has the whole run
        place = os.path.dirname(self._run.dir) if self._run.offline else self._run.url
        self.where = f"W&B has this run at {place}"

    def describe(self, settings: dict[str, Any]) -> None:
        self._run.config.update(settings, allow_val_change=True)  # type: ignore[no-untyped-call]

    def send(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log({"step": point.step} | point.values)

    def close(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending != "finished"))
