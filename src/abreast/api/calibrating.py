"""Giving a finished classifier its operating point."""

from pathlib import Path

from abreast.api.using import labelled, model_at_work
from abreast.data.damage import limit_damage
from abreast.data.item import Split
from abreast.engine import orders
from abreast.errors import InputError
from abreast.events import Listener, Note
from abreast.plan import Pins
from abreast.runs.folder import WEIGHTS, open_run
from abreast.runs.point import POINT, write_point
from abreast.tasks.goal import Calibrated, Goal

FEW_IMAGES = 30  # of a class, by which its recall is known to about a tenth


def calibrate(path: Path, goal: Goal, pins: Pins, tell: Listener) -> Calibrated:
    """On the run's validation images, and in place of any earlier one."""
    run = open_run(path)
    tags, classes = run.recipe.task == "tag", run.header.classes
    if run.recipe.task not in ("classify", "tag"):
        raise InputError(
            f"Only classes and tags have scores to calibrate, and {path} was trained to {run.recipe.task}."
        )
    if not (path / WEIGHTS).is_file():
        raise InputError(
            f"{path} is not finished, and its weights will yet change. Go on with `abreast resume {path}`."
        )
    dataset = labelled(run, {}, pins, tell)
    rows, targets = dataset.val.array, dataset.targets.array[dataset.val.array]
    sizes = {
        name: int((targets[:, n] == 1 if tags else targets == n).sum()) for n, name in enumerate(classes)
    }
    present = [name for name in classes if sizes[name]]
    goals = goal.by_class(classes, present if tags else [min(present, key=sizes.__getitem__)])
    if len(goals) > 1 and not tags:
        raise InputError("An image has one class, so only one can have a threshold. Name that one.")
    if (dataset.index.splits[rows] == Split.TEST).all():
        tell(Note("The run validated on its test split, which this uses up. --holdout spares a new run's."))
    if few := [f"{name!r} ({sizes[name]})" for name in goals if 0 < sizes[name] < FEW_IMAGES]:
        tell(
            Note(
                f"Few validation images set the threshold of {', '.join(few[:5])}, so others will score "
                "otherwise."
            )
        )
    tell = limit_damage(tell, len(rows))
    with model_at_work(run, path / WEIGHTS, dataset, pins, tell) as team:
        calibrated = team.ask_all(orders.Calibrate(goals), tell)[0]
    assert calibrated
    try:
        write_point(path, calibrated.point)
    except OSError as error:
        raise InputError(f"Cannot write {path / POINT}: {error.strerror}.") from None
    return calibrated
