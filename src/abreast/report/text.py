"""The text that a training run prints, and the formatting of metrics and times that all commands share."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from abreast.config.plan import Decision, Plan
from abreast.config.recipe import Recipe
from abreast.config.wording import count, format_bytes, listed
from abreast.data.live.messages import RendererForm
from abreast.planner.memory import memory_strategy_text
from abreast.planner.speed_options import switch_labels
from abreast.runs.events import Finished, Metrics, Problem, Scored, Started
from abreast.runs.ledger import Ledger
from abreast.tasks.calibration_goal import Calibrated
from abreast.tasks.table import task_spec

PHASE_MEANINGS = {
    "startup": "imports, listing the data, building the model",
    "input": "reading, decoding and augmenting images",
    "copy": "moving images to the device",
    "compute": "forward, backward and optimizer step",
    "exchange": "gradient all-reduce",
    "peers": "waiting for a slower replica",
    "eval": "validation",
    "checkpoint": "saving checkpoints",
    "other": "",
}
LINE_WIDTH = 100
LABEL_WIDTH = 8
BAR_WIDTH = 20


def printable(text: str) -> str:
    """Escapes unprintable characters. A file's name may hold a newline or a terminal's control codes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def wrapped(text: str, first: str = "", rest: str = "") -> list[str]:
    """Breaks text into lines, and puts `first` before the first and `rest` before the others."""
    return textwrap.wrap(
        text,
        LINE_WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def labelled_lines(label: str, text: str) -> list[str]:
    """Breaks text into indented lines, with the label in the margin of the first."""
    return wrapped(text, label.ljust(LABEL_WIDTH), " " * LABEL_WIDTH)


def truncated(lines: list[str], limit: int) -> list[str]:
    """Returns the first `limit` lines, and one that counts the rest."""
    if len(lines) <= limit:
        return lines
    return [*lines[:limit], f"  and {len(lines) - limit:,} more, which --json lists"]


def duration(seconds: float) -> str:
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds:02} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02} min"


ON_CACHED_FEATURES = " on cached features"


def speed_text(images_per_second: float, backbone_speed: float | None = None, noun: str = "image") -> str:
    """With a `backbone_speed`, the first figure counts cached features, which only the head gets."""
    text = f"{images_per_second:,.{1 if images_per_second < 100 else 0}f} {noun}s/s"
    if backbone_speed is None:
        return text
    computed = speed_text(backbone_speed) if backbone_speed else "no image went"
    return f"{text}{ON_CACHED_FEATURES} ({computed} through the backbone)"


def sample_noun(task: str) -> str:
    return task_spec(task).labels.sample_noun


def is_skipped(problem: Problem) -> bool:
    """Whether the image is left out. Any other kind of problem names a faulty part of its labels."""
    return problem.kind in ("damaged", "unlabelled")


def opening_lines(started: Started) -> list[str]:
    """Returns the summary of the data, model, recipe and plan that a run prints before its first step."""
    return [
        f"data    {_data_text(started)}",
        f"task    {started.labels_text}",
        f"splits  {started.splits_text}",
        f"model   {_model_text(started.recipe)}",
        *stage_lines(started),
    ]


def stage_lines(started: Started) -> list[str]:
    """Returns the part of the summary that differs between the stages of a run."""
    resumed = f", from step {started.step:,}" if started.step else ""
    return [
        f"recipe  {_recipe_text(started.recipe, started.train_images)}",
        *labelled_lines(" then", _next_stage_text(started.recipe)),
        f"plan    {plan_text(started.plan)}",
        *_decision_lines(started.decisions, started.planning_seconds),
        f"run     {started.run}{resumed}",
        *str(started.placement or "").splitlines(),
    ]


def _data_text(started: Started) -> str:
    recipe = started.recipe
    if not recipe.data.frames:
        images = count(started.train_images, sample_noun(recipe.task))
    elif started.source == RendererForm.REPLAYABLE:
        images = "live frames, replayable,"
    else:
        images = "live frames, not replayable,"
    outputs = task_spec(recipe.task).display.outputs_text(started.outputs)
    validation = "held out" if recipe.validation.holdout else "for validation"
    return f"{images} {outputs}; {started.val_images:,} {validation}"


def _model_text(recipe: Recipe) -> str:
    model = recipe.model
    parts = [f"{model.name} on {model.backbone}" if model.backbone else model.name]
    if model.pretrained:
        parts.append("pretrained")
    elif recipe.init.path:
        parts.append(f"from {recipe.init.path}")
    if recipe.has_images:
        size = "{}x{}".format(*recipe.image.size)
        parts.append({"keep": f"up to {size}", "tile": f"tiles of {size}"}.get(recipe.image.fit, size))
    if model.freeze:
        parts.append(f"{model.freeze} frozen")
    if model.trainable:
        parts.append(f"training only {listed(model.trainable)}")
    if model.freeze_norm:
        parts.append("batch norm frozen")
    if recipe.augment.views:
        parts.append(count(recipe.augment.views, "view"))
    if recipe.step.gathers:
        parts.append("with a loss over the whole batch")
    return ", ".join(parts)


def _recipe_text(recipe: Recipe, train_images: int) -> str:
    steps = recipe.steps - recipe.first_step
    if not recipe.data.frames:
        passes = f"{round(steps * recipe.batch_size / train_images, 2):g} epochs"
    elif recipe.augment.reuse > 1:
        passes = f"each frame {recipe.augment.reuse} times"
    else:
        passes = "each frame once"
    return (
        f"{count(steps, 'step')}{' of fine-tuning' if recipe.is_fine_tuning_stage else ''} ({passes}), "
        f"batch {recipe.batch_size} as {count(len(recipe.slices), 'slice')} of {recipe.slice_size}, "
        f"{_optimizer_text(recipe)}"
    )


def _next_stage_text(recipe: Recipe) -> str:
    config = recipe.fine_tuning
    if not config.is_on or recipe.is_fine_tuning_stage:
        return ""
    condition = ", if validation shows that it pays" if config.trial_steps else ""
    return f"{count(config.steps, 'step')} of fine-tuning all layers{condition}"


def _optimizer_text(recipe: Recipe) -> str:
    """Only the replicas can know what rate a user's optimizer or scheduler has."""
    name, lr = recipe.optimizer.name, recipe.schedule.lr
    if "optimizer" in recipe.user_code:
        rate = "its own learning rate" if lr == 1 else f"{lr:g} times its own learning rate"
    else:
        rate = f"learning rate {lr:g}"
    if recipe.schedule.scheduler:
        return f"{name} scheduled by {recipe.schedule.scheduler}, which is given {rate}"
    return f"{name} at {rate}"


def _decision_lines(decisions: Sequence[Decision], trial_seconds: float) -> Iterator[str]:
    """Yields the speed options that were taken with their gains, then the others with the reasons."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for decision in decisions:
        gain = f" {decision.gain:.{2 if decision.gain < 10 else 0}f}x" if decision.gain else ""
        by_reason[decision.reason].append(decision.option + gain)
    yield from labelled_lines(" gains", ", ".join(by_reason.pop("", [])))
    dropped = (f"{', '.join(options)}: {reason}" for reason, options in by_reason.items())
    yield from labelled_lines(" not", "; ".join(dropped))
    if trial_seconds:
        yield f" trials took {trial_seconds:.1f} s"
    elif any(decision.gain for decision in decisions):
        yield " trials are cached; --tune repeats them"


def closing_lines(task: str, finished: Finished) -> Iterator[str]:
    """Yields the summary of the metrics and the ledger that a run prints at its end."""
    metrics, noun = finished.metrics, sample_noun(task)
    validation = f", {metrics_text(task, metrics)}" if metrics else ""
    speed = speed_text(finished.images_per_second, finished.backbone_images_per_second, noun)
    yield ""
    yield (
        f"Trained on {finished.images:,} {noun}s in {duration(finished.seconds)}, at "
        f"{speed}: loss {finished.loss:.3f}{validation}"
    )
    if task_spec(task).display.shows_table_after_training(metrics):
        yield from metric_table(task, metrics)
    if finished.test_metrics:
        yield f"On the test split: {metrics_text(task, finished.test_metrics)}"
        yield ""
    yield from ledger_lines(finished.ledger)
    if finished.placement:
        yield f"{finished.placement.step_text} A replica took up to {format_bytes(finished.memory)}."
    yield f"The model is in {finished.run}. `abreast why {finished.run}` says what would make it faster."


def ledger_lines(ledger: Ledger) -> list[str]:
    """Returns a line for each phase, the longest first. Those under 1% of the time share a line."""
    if not (total := sum(ledger.values())):
        return []
    large = {phase: seconds for phase, seconds in ledger.items() if seconds >= total / 100}
    rows = [(phase, large[phase], PHASE_MEANINGS[phase]) for phase in sorted(large, key=lambda p: -large[p])]
    if small := [phase for phase in ledger if phase not in large]:
        rows.append(("the rest", total - sum(large.values()), ", ".join(small)))
    return [
        f"  {name:<10} {seconds:>8,.1f} s {share_bar(seconds / total)} {meaning}"
        for name, seconds, meaning in rows
    ]


def share_bar(share: float) -> str:
    return f"{share:>4.0%} {'#' * round(BAR_WIDTH * share):<{BAR_WIDTH}}"


def plan_text(plan: Plan) -> str:
    devices = list(dict.fromkeys(assignment.device for assignment in plan.assignments))
    if plan.machines > 1:
        where = f"on {plan.machines} machines"
    elif devices == ["cpu"]:
        where = f"of {count(plan.threads, 'thread')} on the CPU"
    else:
        where = f"on {', '.join(devices)}"
    parts = [f"{count(plan.replicas, 'replica')} {where}", plan.precision, plan.layout, *switch_labels(plan)]
    if plan.loader_workers:
        parts.append(count(plan.loader_workers, "loader worker"))
    elif plan.loader_threads:
        parts.append(count(plan.loader_threads, "loader thread"))
    if plan.renderers:
        parts.append(count(plan.renderers, "renderer"))
    if plan.exact:
        parts.append("exact")
    elif plan.replicas > 1 and not plan.sharded:
        parts.append(f"{plan.exchange} exchange{' in bf16' if plan.bf16_gradients else ''}")
    if plan.sharded or plan.checkpointed_blocks:
        parts.append(memory_strategy_text(plan))
    if plan.low_memory:
        parts.append(f"about {format_bytes(plan.memory_estimate)} each")
    if plan.validation_device:
        parts.append(f"background validation on {plan.validation_device}")
    return ", ".join(parts)


MAX_TABLE_ROWS = 20


def metrics_text(task: str, metrics: Metrics) -> str:
    """Returns the overall metrics in one line."""
    return task_spec(task).display.metrics_text(metrics)


def validation_line(task: str, result: Scored) -> str:
    covered = f"{result.images:,} {sample_noun(task)}s"
    return f"step {result.step:,}: {metrics_text(task, result.metrics)} on {covered}"


def metric_table(task: str, metrics: Metrics) -> list[str]:
    """Returns a table with a row for each class, tag or target and then a blank line, or nothing."""
    if not (table := task_spec(task).display.metric_table(metrics)):
        return []
    width = min(40, max(len(row[0]) for row in table.rows))
    lines = [
        f"  {name[:width]:<{width}}" + "".join(f"{cell:>13}" for cell in cells)
        for name, *cells in (table.headings, *table.rows[:MAX_TABLE_ROWS])
    ]
    if len(table.rows) > MAX_TABLE_ROWS:
        lines.append(f"  and {len(table.rows) - MAX_TABLE_ROWS:,} more, which --json lists")
    return [*lines, ""]


def calibration_lines(task: str, calibrated: Calibrated) -> list[str]:
    metrics = dict(calibrated.after)
    error_before = calibrated.before["calibration_error"]
    error_after = metrics.pop("calibration_error")
    return [
        f"Fitted on {calibrated.images:,} validation images, so these figures are optimistic. Those of "
        "`abreast eval --test` are not.",
        f"The calibration error was {error_before:.1%}, and is now {error_after:.1%}, at a temperature of "
        f"{calibrated.point.temperature:.3g}.",
        *task_spec(task).display.threshold_lines(calibrated.point.thresholds),
        metrics_text(task, metrics),
        *filter(None, metric_table(task, metrics)),
    ]
