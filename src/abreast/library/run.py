"""A run folder, with what the commands can do to it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from abreast.api.resuming import result_of
from abreast.errors import InputError
from abreast.events import Finished, Metrics
from abreast.hardware.parcel import Parcel
from abreast.library.calling import call
from abreast.library.packing import sort_out
from abreast.models.exported import FORMATS, format_for
from abreast.plan import PIN_SETTINGS, Pins
from abreast.recipe import CODE_SETTINGS, RECIPE_SETTINGS, SELECTION_SETTINGS, Choices
from abreast.runs.folder import open_run
from abreast.settings import Setting
from abreast.tasks.goal import GOAL_SETTINGS, Goal

Place = str | os.PathLike[str]


def split_pins(arguments: Mapping[str, Any], known: Mapping[str, Setting]) -> tuple[Choices, Pins, Parcel]:
    settings, parcel = sort_out(arguments, {**known, **PIN_SETTINGS})
    pins = Pins(**{name: settings.pop(name) for name in PIN_SETTINGS.keys() & settings.keys()})
    return settings, pins, parcel


class Run(os.PathLike[str]):
    """What `train` returns. `Run(path)` opens an earlier one, and takes again the objects that it was given.

    Each method does what the command of its name does, and takes that command's flags as keywords.
    """

    def __init__(self, path: Place, *, quiet: bool = False, **given: Any) -> None:
        self.path, self._quiet = Path(path).absolute(), quiet
        open_run(self.path)
        _, self._parcel = sort_out(given, {k: v for k, v in RECIPE_SETTINGS.items() if k in CODE_SETTINGS})

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"abreast.Run({str(self.path)!r})"

    @property
    def result(self) -> Finished:
        """With the fields of `abreast train --json`."""
        if not (finished := result_of(open_run(self.path))):
            raise InputError(f"{self.path} is not finished. abreast.resume goes on with it.")
        return finished

    @property
    def metrics(self) -> Metrics:
        """Of the finished model, on the validation images."""
        return self.result.metrics

    def evaluate(self, data: Any = None, *, test: bool = False, **settings: Any) -> Metrics:
        choices, pins, parcel = split_pins({"data": data} | settings, SELECTION_SETTINGS)
        return dict(self._call("evaluate", self.path, choices, pins, parcel=parcel, test=test).metrics)

    def calibrate(self, **settings: Any) -> Metrics:
        """The metrics at the new operating point."""
        wanted, pins, _ = split_pins(settings, GOAL_SETTINGS)
        return dict(self._call("calibrate", self.path, Goal(**wanted), pins).after)

    def predict(self, *paths: Place, all_scores: bool = False, **settings: Any) -> list[dict[str, Any]]:
        choices, pins, _ = split_pins(settings, SELECTION_SETTINGS)
        files = [os.fspath(path) for path in paths]
        return list(self._call("predict", self.path, files, choices, pins, all_scores=all_scores))

    def export(self, out: Place | None = None, *, format: str | None = None) -> Path:
        form = format_for(format, Path(out) if out else None)
        path = Path(out) if out else self.path / FORMATS[form]
        self._call("export", self.path, form, path)
        return path

    def report(self, out: Place | None = None, **settings: Any) -> Path:
        path = Path(out) if out else self.path / "report.html"
        self._call("report", [self.path], path, split_pins(settings, {})[1])
        return path

    def _call(self, job: str, *arguments: Any, parcel: Parcel | None = None, **options: Any) -> Any:
        return call(job, Parcel(self._parcel | (parcel or {})), *arguments, quiet=self._quiet, **options)


def given_to(run: Place) -> Parcel:
    """A `Run` remembers its objects."""
    return run._parcel if isinstance(run, Run) else Parcel()


def remembering(path: Place, parcel: Parcel, quiet: bool) -> Run:
    run = Run(path, quiet=quiet)
    run._parcel = parcel
    return run
