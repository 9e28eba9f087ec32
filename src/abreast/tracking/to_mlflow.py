"""A run in MLflow."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from abreast.runs.files import partial_name
from abreast.tracking.tracker import PROJECT, Ending, Point, Tracked

LONGEST_NAME, LONGEST_VALUE = 250, 5000

_SQLITE = "sqlite:///"
_RECEIVED = "abreast.points"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}


class Mlflow:
    def __init__(self, folder: Path, earlier: Tracked) -> None:
        """Where the store does not have the `earlier` run, there is a new one."""
        address, home = os.environ.get("MLFLOW_TRACKING_URI"), ""
        if not address:  # its default lies in the working directory, which a resume need not share
            home = earlier.home if os.path.isfile(earlier.home) else os.path.abspath("mlflow.db")
            address = f"{_SQLITE}{home}"
        if (plain := re.fullmatch(f"{_SQLITE}([^?]+)", address)) and not os.path.exists(plain[1]):
            _make_store(Path(plain[1]))
        self._client = mlflow.MlflowClient(address)
        run = self._find(earlier.id) or self._client.create_run(self._experiment(), run_name=folder.name)
        self._id, self._params = run.info.run_id, run.data.params
        self._client.update_run(self._id, "RUNNING")
        self.tracked = Tracked(earlier.tracker, self._id, home)
        self.received = self._sent = int(run.data.tags.get(_RECEIVED, 0))
        self.where = f"MLflow has this as run {self._id} in {address}"

    def describe(self, settings: dict[str, Any]) -> None:
        """A parameter cannot be changed, so a later value becomes a tag."""
        texts = {name: str(value)[:LONGEST_VALUE] for name, value in settings.items()}
        new = [Param(name, text) for name, text in texts.items() if name not in self._params]
        changed = [RunTag(name, text) for name, text in texts.items() if self._params.get(name, text) != text]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def send(self, points: Sequence[Point]) -> None:
        metrics = [
            Metric(_allowed(name), value, round(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._sent += len(points)
        self._client.set_tag(self._id, _RECEIVED, self._sent, synchronous=True)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, _STATUSES[ending])

    def _find(self, run_id: str) -> Run | None:
        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))


def _make_store(file: Path) -> None:
    """Whole or absent: it takes seconds, and MLflow could not open what a stopped run had left of it."""
    partial = partial_name(file)
    try:
        mlflow.MlflowClient(f"{_SQLITE}{partial}").get_experiment_by_name(PROJECT)
        with contextlib.suppress(OSError):  # another run was quicker, or there are no links here
            os.link(partial, file)
    finally:
        partial.unlink(missing_ok=True)


def _allowed(name: str) -> str:
    """A metric is named after a class or a column, and MLflow takes only what could be a plain path."""
    return "/".join(re.sub(r"[^\w -]", "_", part) or "_" for part in name[:LONGEST_NAME].split("/"))
