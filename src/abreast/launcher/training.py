"""`abreast train` and `abreast resume`: lock the run folder, resolve the job, and supervise it."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from abreast.config.errors import InputError
from abreast.config.overrides import RecipeOverrides
from abreast.config.recipe import COPIED_FILES
from abreast.config.train_config import TrainConfig
from abreast.data.manifest import Manifest
from abreast.data.sources.spool import spool_folder
from abreast.engine.replica_pool import ReplicaPool
from abreast.hardware.cluster import NodeInfo
from abreast.hardware.local_ranks import LocalRanks, run_on_local_rank0
from abreast.hardware.shared_memory import SharedArray
from abreast.launcher import stored_run
from abreast.launcher.diagnosis import with_remembered_remedies
from abreast.launcher.job import note_inheritance, resolve_job
from abreast.launcher.multi_node import LocalState, agree, check_overrides
from abreast.launcher.setting_notes import setting_notes
from abreast.launcher.stages import train_stages
from abreast.launcher.supervisor import RunContext
from abreast.launcher.time_limit import check_for_time, closing_note, note_long_run, with_deadlines
from abreast.planner.devices import check_gpu_for_each
from abreast.planner.job import ResolvedJob
from abreast.planner.rules import likely_replicas
from abreast.planner.slice_size import check_slices, slice_advice
from abreast.runs.checkpoints import newest_valid
from abreast.runs.events import EventSink, Finished, Note
from abreast.runs.folder import RunFolder, check_no_stray_weights, is_run_folder, mark_finished, open_run
from abreast.runs.lock import RunLock
from abreast.runs.logs import EventLog, missing_result_text
from abreast.tracking.tracker import tracking


def train(
    config: TrainConfig,
    path: Path | None,
    emit: EventSink,
    *,
    node: NodeInfo | None = None,
    accept_changed_data: bool = False,
    allow_other_files: bool = False,
    amendable: Collection[str] = (),
    finish_flag: SharedArray | None = None,
) -> Finished:
    """Trains into the folder `path`, or into a new one under runs/.

    If the folder holds this run already, it is resumed, with any changes to the `amendable` settings. With
    `allow_other_files` the folder may hold other files too. `node` is this machine's rank among several.
    The run ends early, and counts as finished, once another process sets the `finish_flag`.
    """
    if config.time_limit:
        check_for_time(config, has_other_machines=bool(node and node.has_other_machines))
    work = functools.partial(
        _train,
        config,
        path,
        emit,
        node=node if node and node.has_other_machines else None,
        accept_changed_data=accept_changed_data,
        allow_other_files=allow_other_files,
        amendable=amendable,
        finish_flag=finish_flag,
    )
    return run_on_local_rank0(node, stored_run.settings_digest(config.recipe), work)


def _train(
    config: TrainConfig,
    path: Path | None,
    emit: EventSink,
    local_ranks: LocalRanks,
    *,
    node: NodeInfo | None,
    accept_changed_data: bool,
    allow_other_files: bool,
    amendable: Collection[str],
    finish_flag: SharedArray | None,
) -> Finished:
    began, log = time.time(), EventLog(emit)
    digest = stored_run.settings_digest(config.recipe, config.time_limit)
    with contextlib.ExitStack() as stack:
        lock = stack.enter_context(_locked(path, config, digest, node, allow_other_files))
        stored = open_run(lock.path) if is_run_folder(lock.path) else None
        changes: list[str] = []
        if stored:
            stored_run.check_user_code(stored)
            # The command that made the run matches it, whatever its --time has made of its length.
            is_repeated = config.time_limit and not amendable and digest == stored.header.settings_digest
            given = RecipeOverrides() if is_repeated else config.recipe
            settings, changes = stored_run.amended_settings(stored, given, amendable)
            if not changes and (finished := _final_result(stored, node)):
                if config.time_limit and not is_repeated:
                    emit(Note("--time has no effect on a finished run. Name another folder with --run."))
                _show_stored_result(finished, lock, config.run.log_to, emit)
                return finished
            config = _config_to_resume(stored, config, settings, lock)
        elif lock.held:
            check_no_stray_weights(lock.path)
        stack.enter_context(tracking(lock.folder, config.run.log_to if lock.held else None, log))
        if changes:
            log(Note(f"The run goes on with changes: {'; '.join(changes)}."))
        if node:
            check_overrides(config.plan)
        config = dataclasses.replace(config, plan=local_ranks.with_one_replica_each(config.plan))

        replicas = likely_replicas(config.plan, local_ranks.machine())
        with ReplicaPool(replicas, config.plan, local_ranks) as pool:
            context = _prepare(pool, config, lock, stored, log, digest, began, accept_changed_data)
            if config.time_limit:
                context = with_deadlines(pool, context, log, is_new=not stored)
            elif not (stored or node):
                note_long_run(pool, context, log)
            _note_settings(config, context, stored, bool(changes), log)
            context = _with_other_machines(context, pool, node, lock, log) if node else _alone(context, log)
            _check_slices(context.job, log)
            context = dataclasses.replace(context, is_amended=bool(changes), finish_flag=finish_flag)
            finished, is_complete = train_stages(pool, lock, context, log, is_new=not stored)
        _log_result(finished, config, log)
        if lock.held and is_complete:
            log.flush()
            mark_finished(lock.folder.path, emit)
        return finished


def resume(
    config: TrainConfig,
    path: Path,
    emit: EventSink,
    *,
    node: NodeInfo | None = None,
    accept_changed_data: bool = False,
    finish_flag: SharedArray | None = None,
) -> Finished:
    """`config.recipe` may say where the data is now, and give the whole run a new length."""
    changes = stored_run.extension(open_run(path), config.recipe)
    return train(
        dataclasses.replace(config, recipe=changes),
        path,
        emit,
        node=node,
        accept_changed_data=accept_changed_data,
        amendable=stored_run.EXTENDABLE,
        finish_flag=finish_flag,
    )


@contextlib.contextmanager
def _locked(
    path: Path | None, config: TrainConfig, digest: str, node: NodeInfo | None, allow_other_files: bool
) -> Iterator[RunLock]:
    """Locks the run folder. Of several machines that share one, only the first holds the lock."""
    if path:
        lock = RunLock(path, allow_other_files=allow_other_files)
    else:
        lock = stored_run.lock_default_folder(config.recipe, digest, shared=bool(node))
    with contextlib.closing(lock):
        with contextlib.suppress(InputError, OSError):
            spool_folder()  # whose lock says that the cache is in use
        if not lock.held and not node:
            raise lock.in_use_error()
        yield lock


def _final_result(stored: RunFolder, node: NodeInfo | None) -> Finished | None:
    """Returns the result of a run that leaves this machine nothing to do."""
    finished = stored_run.result_of(stored)
    # Another machine's copy may be unfinished, and may need this one's last checkpoint.
    return None if finished and node and stored_run.has_checkpoint_of(stored, finished.steps) else finished


def _config_to_resume(
    stored: RunFolder, config: TrainConfig, settings: RecipeOverrides, lock: RunLock
) -> TrainConfig:
    if stored.recipe.data.frames == str(stored.path / COPIED_FILES["frames"]):
        # They are read at each validation, and the folder may have been renamed by then.
        settings = settings | {"frames": str(lock.folder.path / COPIED_FILES["frames"])}
    return stored_run.with_stored_options(stored, dataclasses.replace(config, recipe=settings))


def _show_stored_result(finished: Finished, lock: RunLock, tracker: str | None, emit: EventSink) -> None:
    emit(Note(f"{lock.path} is finished already, and is left as it is."))
    if text := missing_result_text(finished):
        emit(Note(text))
        return
    with tracking(lock.folder, tracker if lock.held else None, emit, catches_up=True):
        emit(finished)


def _prepare(
    pool: ReplicaPool,
    config: TrainConfig,
    lock: RunLock,
    stored: RunFolder | None,
    emit: EventSink,
    digest: str,
    began: float,
    accept_changed_data: bool,
) -> RunContext:
    """Resolves the job, checks it against the stored run if there is one, and finds the checkpoint."""
    job = resolve_job(pool, config.recipe, config.plan, emit, outputs=stored.outputs if stored else None)
    check_gpu_for_each(len(pool.local_ranks), job.devices)
    overrides = config.plan
    manifest = Manifest.of(job.dataset, is_rendered=bool(job.recipe.data.frames))
    stored_run.check_renderer(job, pool.renderer_pool, bool(stored) and not accept_changed_data, emit)
    if stored:
        stored_run.check_data(stored, job, manifest, accept_changed_data, emit)
        overrides = stored_run.with_stored_precision(stored, overrides, job, emit)
    return RunContext(
        job=job,
        config=dataclasses.replace(config, plan=overrides),
        user_overrides=config.plan,
        manifest=manifest,
        digest=digest,
        began=began,
        checkpoint=newest_valid(lock.folder.path, emit, rename_corrupt=lock.held),
    )


def _note_settings(
    config: TrainConfig, context: RunContext, stored: RunFolder | None, is_amended: bool, emit: EventSink
) -> None:
    job = context.job
    if not stored:
        for note in setting_notes(config, job.recipe, job.data_facts, job.model_facts):
            emit(note)
    if not context.checkpoint:
        note_inheritance(job, emit)
    elif stored and is_amended:
        stored_run.note_lr_change(stored.recipe, job.recipe, context.checkpoint.step, emit)


def _check_slices(job: ResolvedJob, emit: EventSink) -> None:
    if job.model_facts.has_sync_batch_norm:
        emit(
            Note(
                "SyncBatchNorm runs as batch norm here, by the statistics of each slice. "
                "A larger --slice-size gives it more images."
            )
        )
    check_slices(job.recipe, job.model_facts)


def _log_result(finished: Finished, config: TrainConfig, log: EventLog) -> None:
    if config.time_limit:
        log(closing_note(config.time_limit, finished))
    log(finished)


def _alone(context: RunContext, emit: EventSink) -> RunContext:
    config = with_remembered_remedies(context.config, context.job, emit)
    _advise(context.job, config, emit)
    return dataclasses.replace(context, config=config)


def _with_other_machines(
    context: RunContext, pool: ReplicaPool, node: NodeInfo, lock: RunLock, emit: EventSink
) -> RunContext:
    local = LocalState(
        data_digest=context.manifest.digest(),
        slice_size=context.config.recipe.get("slice_size"),
        step=context.checkpoint.step if context.checkpoint else 0,
    )
    with pool.startup.part("connecting"):
        agreed = agree(pool, node, context.job, context.config, lock, local, emit)
    return dataclasses.replace(context, job=agreed.job, config=agreed.config, agreed=agreed)


def _advise(job: ResolvedJob, config: TrainConfig, emit: EventSink) -> None:
    recipe, images = job.recipe, job.data_facts.train_images
    for text in slice_advice(recipe, job.model_facts, job.devices, config.plan.replicas):
        emit(Note(text))
    if config.plan.compile and (shapes := job.image_shapes) > 1:
        emit(Note(f"The images have {shapes} shapes, and each is compiled. --fit squash gives them one."))
    if (unseen := images - recipe.steps * recipe.batch_size) > 0 and not (
        recipe.data.frames or config.time_limit
    ):
        emit(
            Note(
                f"The run is shorter than one epoch: {unseen:,} of {images:,} training images are never used."
            )
        )
