"""Whether fine-tuning pays, after a head has been trained. Only validation decides that, never the clock."""

from abreast.config.recipe import Recipe
from abreast.runs.events import Scored
from abreast.tasks.table import task_spec

# A head that is this good, and wrong on so few images, leaves no gain that could be told from chance.
LOW_ERROR, FEW_ERRORS = 0.1, 25
# Nor does any head that is wrong on fewer images than this: by a sign test, mending them all could be luck.
MIN_ERRORS = 6
# The share of the head's error that a trial must remove.
MIN_GAIN = 0.05
# Features on which a head is this bad have to be learnt anew, which may take longer than a trial.
HIGH_ERROR = 1 / 3
# After its trial, fine-tuning stops once this share of its schedule has brought no new best.
PATIENCE_SHARE = 1 / 3


def is_worth_trying(recipe: Recipe, head: Scored | None) -> bool:
    """Whether to begin fine-tuning, given the head's last validation."""
    if not (head and recipe.fine_tuning.trial_steps):
        return True
    error = _error(recipe, head.metrics[recipe.validation.metric])
    if error is None or error >= HIGH_ERROR:
        return True
    return round(error * head.images) >= (FEW_ERRORS if error <= LOW_ERROR else MIN_ERRORS)


def passes_trial(recipe: Recipe, head: float, best: float) -> bool:
    """Whether to go on after the trial, given the metric of the head alone and the best since then."""
    before, after = _error(recipe, head), _error(recipe, best)
    if before is None or after is None:
        return best != head
    return before >= HIGH_ERROR or after < (1 - MIN_GAIN) * before


def has_stalled(recipe: Recipe, best_step: int, validated_step: int) -> bool:
    """Whether the fine-tuning stage has gone too long without a new best. Its trial is time to warm up.

    This counts steps of the schedule, so that a later change of length cannot alter it in a replay.
    """
    since = max(best_step, recipe.trial_end)
    if not recipe.fine_tuning.trial_steps or validated_step <= since:
        return False
    waited = recipe.schedule_step(validated_step) - recipe.schedule_step(since)
    return waited >= PATIENCE_SHARE * (recipe.lengths[0].end - recipe.first_step)


def metric_text(recipe: Recipe, value: float) -> str:
    metric = recipe.validation.metric
    return task_spec(recipe.task).display.named_values({metric: value}, [metric])


def _error(recipe: Recipe, value: float) -> float | None:
    config = recipe.validation
    # A function of the user's may return anything under a built-in name.
    return None if config.metrics else task_spec(recipe.task).error_of(config.metric, value)
