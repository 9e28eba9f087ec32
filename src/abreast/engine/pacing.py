"""Fits the length of a run to `--time` while it trains, from the speed that it has now.

The decisions are pure functions. `Pacer` gives every replica the same measurements to call them with.
"""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Reversible
from typing import NamedTuple

from abreast.config.recipe import Recipe, growing_sizes
from abreast.config.time_limit import Deadline
from abreast.data.dataset import Dataset
from abreast.distributed.group import ProcessGroup
from abreast.engine.evaluation import Evaluator, ValidationSchedule

# The run aims to end this much before its time is up, and is left alone if it would miss that aim by less.
MARGIN_SHARE, SLACK_SHARE = 0.02, 0.01  # of the whole time
EXIT_SECONDS = 0.5
ENDING_MARGIN = 1.2  # once the last validation has begun, nothing can be corrected
DECAY_STEPS = 4  # which may use up the margins, so that a sudden cut does not end at a high learning rate
SAVED_BYTES_PER_SECOND = 200e6  # of the training state, which stands for all that is written at the end

CHECK_SECONDS = 1.0
MIN_CHECKS = 20  # in the steps that are left, so that a wrong estimate uses up little of the schedule
TOLERANCE = 0.05  # of the steps that are left. The smaller it is, the more changes the recipe holds
MIN_WINDOW_SECONDS, MIN_INTERVALS, MAX_INTERVALS = 2.0, 3, 1000
HEAD_SHARE = 0.06  # of the whole time, which computing features must leave for the steps that use them
MIN_FEATURES_SHARE = 0.05  # which even a late run spends on them, or it would learn nothing
NEXT_STAGE_MARGIN = 1.25


class Interval(NamedTuple):
    steps: float  # a step on smaller images counts as part of one
    seconds: float


class Costs(NamedTuple):
    """The seconds that the parts of the rest of a run take."""

    step: float
    ending: float  # all that follows the last step
    validation: float = 0.0
    validation_interval: int = 1  # the fewest steps between two
    max_validations: int | None = None  # before the last step


def step_seconds(intervals: Reversible[Interval], seconds_left: float) -> float:
    """The recent time of a step. The less time is left to make up for an error, the more recent it is.

    The slowest interval is left out: one stall has taken its time already, and says nothing of the rest.
    """
    window = max(MIN_WINDOW_SECONDS, seconds_left / 4)
    recent: list[Interval] = []
    covered = 0.0
    for interval in reversed(intervals):
        recent.append(interval)
        covered += interval.seconds
        if covered >= window and len(recent) >= MIN_INTERVALS:
            break
    kept = sorted(recent, key=lambda each: each.seconds / each.steps)[:-1] or recent
    return max(1e-6, sum(each.seconds for each in kept) / sum(each.steps for each in kept))


def steps_that_fit(seconds: float, costs: Costs) -> int:
    seconds -= costs.ending
    steps = seconds / (costs.step + costs.validation / costs.validation_interval)
    if costs.max_validations is not None:
        steps = max(steps, (seconds - costs.max_validations * costs.validation) / costs.step)
    return max(0, int(steps))


def corrected_steps_left(steps_left: int, seconds_left: float, total_seconds: float, costs: Costs) -> int:
    """How many more steps to take: at least one, and `steps_left` if that is near enough."""
    fitting = steps_that_fit(seconds_left - MARGIN_SHARE * total_seconds, costs)
    slack = int(SLACK_SHARE * total_seconds / costs.step)
    if abs(fitting - steps_left) <= max(slack, TOLERANCE * steps_left):
        return steps_left
    to_decay = min(DECAY_STEPS, int((seconds_left - costs.ending / ENDING_MARGIN) / costs.step))
    return max(1, fitting, min(max(slack, to_decay), steps_left))


def steps_to_next_check(steps_left: int, last_interval: int, step: float) -> int:
    return max(1, min(int(CHECK_SECONDS / step), steps_left // MIN_CHECKS, 4 * last_interval))


def seconds_for_next_stage(seconds_left: float, least: float) -> float:
    """How much of the time to leave for a stage that needs at `least` so much. With too little, none."""
    return max(least, seconds_left / 2) if least and seconds_left >= NEXT_STAGE_MARGIN * least else 0.0


def mean_step_size(recipe: Recipe, start: float, stop: float) -> float:
    """The pixels of the steps between two shares of the schedule, relative to the full image size."""
    if not recipe.image.progressive:
        return 1.0
    areas = [math.prod(size) / math.prod(recipe.image.size) for size in growing_sizes(recipe.image.size)]
    shares = (start + (stop - start) * (n + 0.5) / 100 for n in range(100))
    return sum(areas[int(len(areas) * share)] for share in shares) / 100


class Pacer:
    """Measures the steps and validations of one stage. All replicas call its methods together."""

    def __init__(
        self,
        deadline: Deadline,
        group: ProcessGroup,
        dataset: Dataset,
        evaluator: Evaluator,
        schedule: ValidationSchedule,
        state_bytes: int,
    ) -> None:
        self._deadline = deadline
        self.max_steps = deadline.max_steps  # of the stage
        self._group = group
        self._evaluator = evaluator
        self._schedule = schedule
        self._tests_per_validation = len(dataset.test.array) / max(1, len(dataset.val.array))
        self._save_seconds = state_bytes / SAVED_BYTES_PER_SECOND + EXIT_SECONDS
        self._intervals: deque[Interval] = deque(maxlen=MAX_INTERVALS)
        self._validation_seconds: float | None = None  # of the latest
        self._test_seconds = 0.0
        self._step_seconds_then: float | None = None  # at the latest validation
        self._reserved = 0.0  # for the next stage
        self._first_step = self._checked_step = self._next_check = 0
        self._checked_at = 0.0

    @contextlib.contextmanager
    def timing_validation(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._checked_at += (seconds := time.monotonic() - began)
        self._record_validation(seconds)

    def begin_features(self, step: int) -> Callable[[int], bool]:
        """Gets validation its features first, since training can make do with fewer.

        Returns a function that says, by this replica's clock, whether to stop at those for so many steps.
        """
        for _ in range(2):  # the second time shows what each later validation takes
            with self.timing_validation():
                self._evaluator.evaluate(step)
        limit, began = self._deadline.limit, time.monotonic()
        ending = ENDING_MARGIN * ((self._validation_seconds or 0.0) + self._test_seconds) + self._save_seconds

        def is_enough(steps: int) -> bool:
            is_late = limit.seconds_left() < ending + (MARGIN_SHARE + HEAD_SHARE) * limit.seconds
            return is_late and steps > step and time.monotonic() - began > MIN_FEATURES_SHARE * limit.seconds

        return is_enough

    def start(self, recipe: Recipe, step: int) -> int:
        """Returns the length to begin the steps with."""
        (seconds_left,) = self._group.all_reduce_min([self._deadline.limit.seconds_left()])
        self._reserved = seconds_for_next_stage(seconds_left, self._deadline.next_stage_seconds)
        self._first_step, self._next_check = step, step + 1
        return min(recipe.steps, recipe.first_step + self.max_steps)

    def is_due(self, step: int) -> bool:
        return step >= self._next_check

    def check(self, recipe: Recipe, step: int) -> int:
        """Returns the length that the run is to have from this step on."""
        steps, seconds = step - self._checked_step, time.monotonic() - self._checked_at
        if self._validation_seconds is None:
            self._record_validation(self._evaluator.estimate_seconds())
        limit = self._deadline.limit
        with self._group.heartbeat.waiting_for_peers():
            rows = self._group.all_gather(
                [-limit.seconds_left(), seconds, self._validation_seconds or 0.0, self._test_seconds]
            )
        overdue, seconds, validation, test = map(max, zip(*rows, strict=True))
        self._checked_step, self._checked_at, self._next_check = step, time.monotonic(), step + 1
        if step == self._first_step + 1:  # which includes compiling, and the first images from a cold cache
            return recipe.steps

        seconds_left, progress = -overdue - self._reserved, recipe.progress(step)
        size = mean_step_size(recipe, recipe.progress(step - steps), progress)
        self._intervals.append(Interval(steps * size, seconds))
        full_step = step_seconds(self._intervals, seconds_left)
        self._step_seconds_then = self._step_seconds_then or full_step
        slowdown = max(1.0, full_step / self._step_seconds_then)  # which validation will suffer too
        # The best weights are validated once more, unless they are the last.
        ending = ENDING_MARGIN * slowdown * (validation + test) + recipe.keeps_best * slowdown * validation
        costs = Costs(
            step=full_step * mean_step_size(recipe, progress, 1.0),
            ending=ending + self._save_seconds,
            validation=slowdown * validation,
            validation_interval=self._schedule.min_interval,
            max_validations=self._schedule.most_left(step),
        )
        length = step + corrected_steps_left(recipe.steps - step, seconds_left, limit.seconds, costs)
        length = min(length, recipe.first_step + self.max_steps)
        done, planned = step - recipe.first_step, min(length, recipe.steps) - recipe.first_step
        if done < self._deadline.fixed_steps <= planned // 2:
            length = recipe.steps
        self._next_check = step + steps_to_next_check(length - step, steps, costs.step)
        return length

    def _record_validation(self, seconds: float) -> None:
        if self._validation_seconds is None:  # like the first validation, the test finds nothing cached
            self._test_seconds = seconds * self._tests_per_validation
        self._validation_seconds, self._step_seconds_then = seconds, None
