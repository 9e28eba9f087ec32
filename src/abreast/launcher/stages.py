"""A run's stages: a head on frozen features, and then all layers if validation shows that it may pay.

Most recipes have only one stage. Each gets a plan of its own, and their steps are numbered in one series.
"""

import dataclasses
import time

from abreast.config.errors import InputError, StoppedError
from abreast.config.recipe import Recipe
from abreast.config.sections import FineTuningConfig
from abreast.config.time_limit import Deadline
from abreast.config.wording import count
from abreast.engine.replica_pool import ReplicaPool
from abreast.launcher.multi_node import agreed_for
from abreast.launcher.planning import plan_by_rule
from abreast.launcher.supervisor import RunContext, Supervisor
from abreast.planner.slice_size import check_slices
from abreast.report.text import duration
from abreast.runs.events import Finished, Note, Scored
from abreast.runs.folder import store_recipe
from abreast.runs.lock import RunLock
from abreast.runs.logs import EventLog
from abreast.runs.startup import StartupTimer
from abreast.tasks.defaults import with_implied_fine_tuning
from abreast.tasks.fine_tuning import is_worth_trying, metric_text

MIN_SHARE_OF_ESTIMATE = 0.8  # of fine-tuning's time. The head has aimed to leave all of it, if any


def train_stages(
    pool: ReplicaPool, lock: RunLock, context: RunContext, log: EventLog, *, is_new: bool
) -> tuple[Finished, bool]:
    """Trains from the newest checkpoint. Returns the result, and whether the run has come to its end."""
    recipe = context.job.recipe
    if not recipe.fine_tuning.is_on:
        return Supervisor(pool, lock, context, log).run(), True
    check_slices(recipe, context.job.model_facts.unfrozen or context.job.model_facts)
    if context.saved_step > recipe.steps:
        return Supervisor(pool, lock, _for_fine_tuning(context), log).run(), True

    supervisor = Supervisor(pool, lock, context, log)
    head = supervisor.run()
    if supervisor.result.ended_by_caller:
        return head, True
    if not is_worth_trying(recipe, validation := supervisor.result.validation):
        assert validation
        log(Note(_skipped_text(recipe, validation)))
        return head, True
    recipe, stage = supervisor.context.job.recipe, _for_fine_tuning(_afresh(supervisor.context))
    if reason := _lack_of_time(context.deadline) or _lack_of_memory(stage):
        if is_new:
            store_recipe(lock.folder.path, dataclasses.replace(recipe, fine_tuning=FineTuningConfig()))
        else:  # an earlier command has planned it
            reason += f" It is left for later: abreast resume {lock.path}"
        log(Note(f"Only the head is trained, because {reason}"))
        return head, is_new
    if supervisor.signals:  # which came too late to interrupt the head
        message = f"stopped before fine-tuning. The head is saved. To go on: abreast resume {lock.path}"
        raise StoppedError(message, supervisor.signals[0])
    log(Note(_beginning_text(recipe, validation, is_timed=bool(context.deadline))))
    if not context.deadline:
        finish = f"abreast resume {lock.path} --no-fine-tune"
        log(Note(f"`abreast predict` can use the head now. To finish early, press Ctrl-C and run: {finish}"))

    pool.startup = StartupTimer()
    pool.forget_group()
    fine_tuned = Supervisor(pool, lock, stage, log).run()
    whole = dataclasses.replace(
        fine_tuned,
        seconds=time.time() - context.began,
        ledger={phase: seconds + head.ledger[phase] for phase, seconds in fine_tuned.ledger.items()},
        memory=max(head.memory, fine_tuned.memory),
    )
    return whole, True


def _lack_of_time(head: Deadline | None) -> str:
    if head and head.limit.seconds_left() < MIN_SHARE_OF_ESTIMATE * head.next_stage_seconds:
        return f"fine-tuning would need about {duration(head.next_stage_seconds)} more of --time."
    return ""


def _lack_of_memory(stage: RunContext) -> str:
    """Fine-tuning that nobody has asked for must not fail a run whose head fits."""
    if stage.agreed or with_implied_fine_tuning(stage.config.recipe).get("fine_tune"):
        return ""
    try:
        plan_by_rule(stage.config.plan, stage.job)
    except InputError as error:
        return f"fine-tuning cannot run here. {error}"
    return ""


def _afresh(context: RunContext) -> RunContext:
    """Drops what holds only for the head: its checkpoint, and the precision that it has been trained in."""
    plan = dataclasses.replace(context.config.plan, precision=context.user_overrides.precision)
    agreed = context.agreed and dataclasses.replace(context.agreed, step=0, source=0)
    return dataclasses.replace(
        context,
        config=context.config if agreed else dataclasses.replace(context.config, plan=plan),
        began=time.time(),
        checkpoint=None,
        agreed=agreed,
        is_amended=False,
    )


def _for_fine_tuning(context: RunContext) -> RunContext:
    whole, model = context.job.recipe, context.job.model_facts
    assert model.unfrozen
    job = dataclasses.replace(context.job, recipe=whole.fine_tuning_stage(), model_facts=model.unfrozen)
    config = context.config.with_values({"int8": None})  # no layer is frozen any more
    given = dataclasses.replace(context.user_overrides, int8=None)
    agreed = context.agreed and agreed_for(job, config, context.agreed)
    return dataclasses.replace(
        context,
        job=job,
        config=config,
        user_overrides=given,
        agreed=agreed,
        whole_recipe=whole,
        deadline=context.fine_tuning_deadline,
    )


def _head_text(recipe: Recipe, head: Scored) -> str:
    value = metric_text(recipe, head.metrics[recipe.validation.metric])
    return f"The head alone has {value} on {count(head.images, 'validation image')}"


def _skipped_text(recipe: Recipe, head: Scored) -> str:
    return (
        f"{_head_text(recipe, head)}. With so few errors no gain from fine-tuning could be told from chance, "
        "so the backbone stays as it is. --fine-tune-trial 0 always fine-tunes."
    )


def _beginning_text(recipe: Recipe, head: Scored | None, *, is_timed: bool) -> str:
    config = recipe.fine_tuning
    length = "as long as --time allows" if is_timed else count(config.steps, "step")
    text = f"All layers are now fine-tuned for {length}"
    if not head:
        return f"{text}."
    trial = f", unless the first {config.trial_steps:,} show too little gain" if config.trial_steps else ""
    return f"{_head_text(recipe, head)}, and is saved as the model so far. {text}{trial}."
