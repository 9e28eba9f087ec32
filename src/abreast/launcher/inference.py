"""`abreast eval`, `predict` and `calibrate`: the commands that run a trained model over images."""

import contextlib
import dataclasses
import itertools
import os
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from abreast.config.errors import InputError
from abreast.config.overrides import RecipeOverrides, only, overrides_of
from abreast.config.plan import PlanOverrides
from abreast.config.sections import DataConfig
from abreast.config.settings import changed
from abreast.data.dataset import Dataset, for_evaluation, for_predicting, for_revalidation
from abreast.data.item import Item, Location, Split
from abreast.data.listing import first_videos, unlabelled_items
from abreast.data.live.first_frames import with_first_frames
from abreast.data.live.renderer_pool import RendererPool
from abreast.data.problems import DeferredProblems, limit_corrupt_images
from abreast.data.sources.dispatch import storable_name
from abreast.data.user_code import is_python_object
from abreast.data.video import (
    FrameBuffer,
    FrameTime,
    is_video_item,
    read_frames,
    require_video_library,
)
from abreast.engine import messages
from abreast.engine.replica_pool import ReplicaPool
from abreast.hardware.machine import this_machine
from abreast.launcher.job import data_config, describe_model, find_machine
from abreast.launcher.stored_run import check_validation_images
from abreast.planner.devices import usable_devices
from abreast.planner.rules import choose_plan, likely_replicas, with_prefetching
from abreast.report.predictions import DEFAULT_MASK_DIR, with_saved_files
from abreast.runs.checkpoints import list_checkpoints
from abreast.runs.events import EventSink, Note, Preparing, Problem, Scored
from abreast.runs.folder import (
    OPERATING_POINT_FILE,
    WEIGHTS_FILE,
    RunFolder,
    is_run_folder,
    open_run,
)
from abreast.runs.lock import RunLock, is_locked
from abreast.runs.serialization import write_record
from abreast.tasks.calibration_goal import Calibrated, Goal
from abreast.tasks.table import all_label_types, check_flag, task_spec

POLL_SECONDS = 0.25
START_SECONDS = 10.0  # for a training command that was started at the same time
# Replicas wait for each other between rounds of predicting, so those grow until either limit is met.
ROUND_SECONDS, MAX_ROUND_IMAGES = 1.0, 8192

_LATE_VIDEO = "it is a video, and the output has begun without frames. List it first, or name it as a PATH"


def evaluate(
    path: Path, settings: RecipeOverrides, overrides: PlanOverrides, emit: EventSink, *, test: bool = False
) -> Scored:
    """Evaluates on the data that `settings` names, or else on the run's own validation images."""
    run = open_run(path)
    with run.weights(emit) as weights:
        dataset = evaluation_dataset(run, settings, overrides, emit, test=test)
        return evaluate_dataset(run, weights, dataset, overrides, emit)


def evaluate_dataset(
    run: RunFolder, weights: Path, dataset: Dataset, overrides: PlanOverrides, emit: EventSink
) -> Scored:
    emit = limit_corrupt_images(emit, len(dataset.val.array))
    with loaded_model(run, weights, dataset, overrides, emit) as pool:
        return _evaluate(pool, messages.Evaluate(run.recipe.steps), emit)


def follow(
    path: Path, settings: RecipeOverrides, overrides: PlanOverrides, emit: EventSink
) -> Iterator[Scored]:
    """Evaluates each checkpoint as it appears, for as long as some command is writing the run."""
    deadline = time.monotonic() + START_SECONDS
    while not list_checkpoints(path) and (
        is_locked(path) or (not is_run_folder(path) and time.monotonic() < deadline)
    ):
        time.sleep(POLL_SECONDS)
    run, last = open_run(path), 0
    if run.recipe.fine_tuning.is_on:  # the backbone of a later checkpoint may differ
        run = dataclasses.replace(run, recipe=run.recipe.fine_tuning_stage())
    dataset = evaluation_dataset(run, settings, overrides, emit)
    emit = limit_corrupt_images(emit, len(dataset.val.array))
    with contextlib.ExitStack() as stack:
        pool = None
        while True:
            is_training = is_locked(path)
            checkpoint = next((found for found in list_checkpoints(path) if found.step > last), None)
            if not checkpoint:
                if not is_training:
                    return
                time.sleep(POLL_SECONDS)
                continue
            last = checkpoint.step
            with checkpoint.temporary_copy() as weights:
                if weights:
                    pool = pool or stack.enter_context(loaded_model(run, weights, dataset, overrides, emit))
                    yield _evaluate(pool, messages.Evaluate(last, weights), emit)
                else:
                    emit(Note(f"The checkpoint {checkpoint.path} is damaged or gone, and is not evaluated."))


def _evaluate(pool: ReplicaPool, request: messages.Evaluate, emit: EventSink) -> Scored:
    scored = pool.request_all(request, emit)[0]
    assert scored, "limit_corrupt_images stops the work long before all images are unreadable"
    return scored


def evaluation_dataset(
    run: RunFolder,
    settings: RecipeOverrides,
    overrides: PlanOverrides,
    emit: EventSink,
    *,
    test: bool = False,
) -> Dataset:
    """The labelled images that `settings` name, or else the run's own validation or `test` images."""
    recipe, path = run.recipe, run.path
    if "data" in settings:
        # Other tables for the same model are likely to name their columns as its own did.
        keys = ["image_column", "label_column", "tag_separator", "task", "targets", "angles", "box_frame"]
        keys += ["mask_values", "ignore_values"]
        if os.path.isfile(recipe.data.label_map):
            keys.append("label_map")
        if storable_name(settings["data"]) == recipe.data.source:  # it must be split as it was in training
            keys += ["split_column", "exclude", "layout_rules"]
        same_columns = only(overrides_of(recipe), keys)
        with contextlib.closing(RendererPool(overrides)) as renderer_pool:
            config = with_first_frames(
                data_config(same_columns | settings),
                all_label_types(),
                renderer_pool,
                recipe.seed,
                (),
                emit,
                for_eval=True,
            )
        dataset = for_evaluation(config, all_label_types(), run.outputs, emit, test=test)
        same = (storable_name(config.source), config.query) == (recipe.data.source, recipe.data.query)
        if same and not is_python_object(recipe.data.source) and not dataset.index.splits.any():
            emit(
                Note(
                    f"The run trained on most of these images. `abreast eval {path}` evaluates on the others."
                )
            )
    elif settings:
        raise InputError("Name the data that these flags are about: abreast eval RUN DATA.")
    else:
        dataset = for_revalidation(recipe, all_label_types(), run.outputs, emit, test=test)
        if not test:
            check_validation_images(run, dataset)
    return dataset


class Prediction(NamedTuple):
    location: Location  # of the image. A frame is there only until the next prediction is asked for
    document: dict[str, object]  # as `predict --json` prints it
    time: FrameTime | None = None  # if it is a frame of a video


def predict(
    path: Path,
    paths: Sequence[str],
    settings: RecipeOverrides,
    overrides: PlanOverrides,
    emit: EventSink,
    *,
    all_scores: bool = False,
    mask_dir: Path | None = None,
    flags: Sequence[str] = (),
) -> Generator[Prediction, None, None]:
    """Yields predictions in the order of `paths`. An image that cannot be read is reported and left out.

    A video has one for each frame. If there is any video, every prediction has a `frame` and a `time`.
    `settings` say how tables are read. `flags` are others that the user gave, which only some tasks take.
    """
    run = open_run(path)
    recipe = run.recipe
    recipe.require_images("`abreast predict`")
    for flag in [*flags, "--mask-dir"] if mask_dir else flags:
        check_flag(recipe.task, flag)
    if all_scores and not task_spec(recipe.task).predicts_scores:
        raise InputError(f"--all-scores is for classes, and {path} was trained to {recipe.task}.")
    same_columns = DataConfig(source="", image_column=recipe.data.image_column, task=recipe.task)
    config = changed(same_columns, **settings)
    omissions = DeferredProblems(emit)
    items = unlabelled_items(paths, config, all_label_types(), omissions)
    # Enough images to tell how many replicas will have work.
    if first := list(itertools.islice(items, min(MAX_ROUND_IMAGES, 256 * recipe.eval_batch_size))):
        # The output's columns depend on whether there is any video, however late it comes.
        videos = [item.name for item in first if is_video_item(item)] or first_videos(paths[1:])
        if videos:
            require_video_library(videos[0])
        sample = for_predicting(
            itertools.filterfalse(is_video_item, first), task_spec(recipe.task).labels, run.outputs
        )
        images = MAX_ROUND_IMAGES if videos else len(first)
        with (
            run.weights(emit) as weights,
            loaded_model(run, weights, sample, overrides, emit, images) as pool,
        ):
            predictor = _Predictor(pool, run, all_scores, bool(videos), omissions)
            for prediction in predictor.predictions(itertools.chain(first, items)):
                omissions.release()
                yield prediction._replace(
                    document=with_saved_files(prediction.document, mask_dir or DEFAULT_MASK_DIR)
                )
    omissions.finish()


def predict_documents(*arguments: Any, **options: Any) -> list[dict[str, Any]]:
    """`predict` for a caller in another process, to which a generator cannot be sent."""
    return [prediction.document for prediction in predict(*arguments, **options)]


class _Predictor:
    """Reads no more images until the caller has taken the last predictions, so memory stays flat."""

    def __init__(
        self, pool: ReplicaPool, run: RunFolder, all_scores: bool, has_videos: bool, emit: EventSink
    ) -> None:
        self._pool = pool
        self._labels = task_spec(run.recipe.task).labels
        self._outputs = run.outputs
        self._all_scores = all_scores
        self._has_videos = has_videos
        self._emit = emit
        # A round is a whole number of batches for each replica, so its length changes no prediction.
        self._least_round = run.recipe.eval_batch_size * len(pool.pids)
        self._done = 0

    def predictions(self, items: Iterator[Item]) -> Iterator[Prediction]:
        for are_videos, group in itertools.groupby(items, is_video_item):
            if not are_videos:
                yield from self._of_images(group)
            elif self._has_videos:
                yield from itertools.chain.from_iterable(map(self._of_video, group))
            else:  # only a table can hide one so far down
                for video in group:
                    self._emit(Problem(video.name, _LATE_VIDEO))

    def _of_images(self, items: Iterator[Item]) -> Iterator[Prediction]:
        size, no_time = self._least_round, {"frame": None, "time": None} if self._has_videos else {}
        while images := list(itertools.islice(items, size)):
            began = time.monotonic()
            documents = self._round(images)
            if time.monotonic() - began < ROUND_SECONDS and 2 * size <= MAX_ROUND_IMAGES:
                size *= 2
            for row, document in documents:
                yield Prediction(images[row].location, {"path": images[row].name, **no_time, **document})

    def _of_video(self, video: Item) -> Iterator[Prediction]:
        with contextlib.closing(read_frames(video, self._emit)) as decoded:
            if not (first := next(decoded, None)):
                return
            frames, buffer = itertools.chain([first], decoded), FrameBuffer(first, self._least_round)
            while placed := [
                (buffer.put(slot, frame), frame.time)
                for slot, frame in enumerate(itertools.islice(frames, buffer.capacity))
            ]:
                for row, document in self._round([Item(video.name, location) for location, _ in placed]):
                    location, shown = placed[row]
                    position = {"path": video.name, "frame": shown.number, "time": shown.seconds}
                    yield Prediction(location, position | document, shown)

    def _round(self, images: list[Item]) -> list[tuple[int, dict[str, Any]]]:
        """Returns the prediction of each readable image, after its position."""
        request = messages.Predict(for_predicting(images, self._labels, self._outputs), self._all_scores)
        shares = self._pool.request_all(request, self._emit)
        self._done += len(images)
        self._emit(Preparing("predicting", self._done))
        return sorted(pair for share in shares for pair in share.items())


@contextlib.contextmanager
def loaded_model(
    run: RunFolder,
    weights: Path,
    dataset: Dataset,
    overrides: PlanOverrides,
    emit: EventSink,
    images: int = 0,
) -> Iterator[ReplicaPool]:
    """Replicas with the weights loaded, for `dataset.val` or so many `images`.

    One pass does not repay a cache or trials.
    """
    batches = -(-(images or len(dataset.val.array)) // run.recipe.eval_batch_size)
    overrides = dataclasses.replace(overrides, precision="fp32")
    with ReplicaPool(min(batches, likely_replicas(overrides, this_machine())), overrides) as pool:
        machine = find_machine(pool, overrides, emit)
        model = describe_model(pool, overrides_of(run.recipe) | {"fine_tune": False}, dataset, emit)
        devices = usable_devices(overrides, machine, model, emit)
        plan = with_prefetching(choose_plan(overrides, machine, devices, model, batches), overrides, dataset)
        pool.prepare(messages.Workload(plan, run.recipe, dataset, weights=weights), emit)
        yield pool


FEW_IMAGES = 30  # of a class; with so many, its recall is known to about a tenth


def calibrate(path: Path, goal: Goal, overrides: PlanOverrides, emit: EventSink) -> Calibrated:
    """Fits an operating point on the run's validation images. It replaces any earlier one."""
    run = open_run(path)
    run.recipe.require_images("`abreast calibrate`")
    if not task_spec(run.recipe.task).predicts_scores:
        raise InputError(
            f"Only classes and tags have scores to calibrate, and {path} was trained to {run.recipe.task}."
        )
    if not run.is_finished:
        raise InputError(
            f"{path} is not finished, and its weights will yet change. Go on with `abreast resume {path}`."
        )
    # Without the lock, the run might be extended meanwhile, and its new model get the old one's point.
    with contextlib.closing(RunLock(path)) as lock:
        if not lock.held:
            raise InputError(f"{path} is in use by another abreast command. Wait for it to end.")
        calibrated = _fit_operating_point(run, lock.folder.path / WEIGHTS_FILE, goal, overrides, emit)
        try:
            write_record(lock.folder.path / OPERATING_POINT_FILE, calibrated.point)
        except OSError as error:
            raise InputError(f"Cannot write {lock.path / OPERATING_POINT_FILE}: {error.strerror}.") from None
    return calibrated


def _fit_operating_point(
    run: RunFolder, weights: Path, goal: Goal, overrides: PlanOverrides, emit: EventSink
) -> Calibrated:
    spec, dataset = task_spec(run.recipe.task), evaluation_dataset(run, {}, overrides, emit)
    rows, (sizes, unnamed) = dataset.val.array, spec.calibration_targets(dataset)
    goals = goal.by_class(run.header.classes, unnamed)
    spec.check_thresholds(list(goals))
    if (dataset.index.splits[rows] == Split.TEST).all():
        emit(
            Note(
                "The run validated on its test split, which this uses up. A new run with --holdout keeps "
                "its test split untouched."
            )
        )
    if few := [f"{name!r} ({sizes[name]})" for name in goals if 0 < sizes[name] < FEW_IMAGES]:
        emit(
            Note(
                f"Few validation images set the threshold of {', '.join(few[:5])}, so it may perform "
                "differently on other images."
            )
        )
    emit = limit_corrupt_images(emit, len(rows))
    with loaded_model(run, weights, dataset, overrides, emit) as pool:
        calibrated = pool.request_all(messages.Calibrate(goals), emit)[0]
    assert calibrated
    return calibrated
