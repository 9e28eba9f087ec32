"""Decides which options to use, from the times of the script's own steps. No step is run twice.

A trial costs what its slower side loses. So the likely options are all on from the start, and each is left
out only for as long as it takes to be sure of its gain. A large gain needs a single step.
"""

import math
import statistics
from collections.abc import Generator, Mapping, Sequence
from typing import TypeVar

from .option import Option, StepTimes

Result = TypeVar("Result")
# Yields the names of the options for the next step, and is sent its times, or None if they are unusual.
Steps = Generator[frozenset[str], StepTimes | None, Result]

ALL_TOGETHER = "all"  # the key of the gain of all the options that are kept, against the plain steps
TURN_SECONDS = 0.4  # of steps on one side of a trial
MAX_TURN_STEPS = 20
MAX_TURNS = 4  # on each side
NOISE = 0.2  # by which one turn may differ from the next on a busy machine
LONG_STEP_SECONDS = 0.5  # in such a step, what a switch costs the caches is too little to matter
ONE_WAY_TURNS = 3
# The gain of all the options together rests on these. Only the plain turns cost time.
PLAIN_TURNS = 2
FINAL_TURNS = 3


class Search:
    def __init__(self, options: Sequence[Option], remembered: Mapping[str, float]) -> None:
        self._options = options
        self.gains = dict(remembered)
        self.measured: set[str] = set()  # in this run
        self.is_settled = False
        self._chosen: set[str] = set()
        self._last: frozenset[str] = frozenset()  # the options of the last step
        self._warm: set[str] = set()  # those that have been through a step
        self._plain: list[StepTimes] = []
        self._latest: list[StepTimes] = []  # of the chosen options

    @property
    def chosen(self) -> frozenset[str]:
        return self._workable(self._chosen)

    @property
    def total_gain(self) -> float | None:
        """None if it was measured with an option that has failed since, or that is not due yet."""
        kept = {
            option.name for option in self._options if self._is_kept(option) and option.name in self.gains
        }
        return self.gains.get(ALL_TOGETHER) if kept <= self.chosen else None

    def steps(self) -> Steps[None]:
        """Runs for as long as the script does, since an option may become due late."""
        waiting = list(self._options)
        while True:
            due = [option for option in waiting if option.failure or option.is_due()]
            waiting = [option for option in waiting if option not in due]
            self._chosen |= {option.name for option in due if self._is_kept(option)}
            untried = [option for option in due if option.name not in self.gains and not option.unmeasured]
            if untried := [option for option in untried if not option.failure]:
                self.is_settled = False
                yield from self._try_all(untried)
            self.is_settled = True
            self._last = self.chosen
            yield self._last

    def _is_kept(self, option: Option) -> bool:
        if option.unmeasured or self.gains.get(option.name, 0) >= option.min_gain:
            return True
        return any(other.needs == option.name and self._is_kept(other) for other in self._options)

    def _try_all(self, options: Sequence[Option]) -> Steps[None]:
        is_first = ALL_TOGETHER not in self.gains
        baseline = self.chosen
        if is_first:
            baseline &= {option.name for option in self._options if option.unmeasured}
            # The second step is the first with the optimizer's state, and is slow while the memory grows.
            # A plain one would overstate every gain, so the options get their own slow first step here.
            likely = {option.name for option in options if option.is_likely and option.alternates}
            yield self._switch_to(baseline | likely)
        self._plain = self._latest = yield from self._turn(baseline, PLAIN_TURNS)
        self._chosen |= {
            option.name
            for option in options
            if option.is_likely and option.is_promising(_median(self._plain))
        }
        for option in options:
            if option.name in self._chosen or (
                not option.is_likely and option.is_promising(_median(self._latest))
            ):
                yield from self._try(option)
            elif option.is_likely:
                self.gains[option.name] = 1.0
        # A likely option may have lost to other programs, or to threads that were too many at the time.
        for option in reversed(options):  # an option comes before the one that it needs
            if option.is_likely and option.alternates and option.name in self.measured - self._chosen:
                yield from self._try(option)
        if not is_first and self.chosen.isdisjoint(option.name for option in options):
            return
        final = yield from self._turn(self.chosen, FINAL_TURNS)
        # Of two plain steps the faster counts, since the first ones of a run are still speeding up.
        gain = statistics.median_low(each.step for each in self._plain) / _median(final).step
        self.gains[ALL_TOGETHER] = gain * self.gains.get(ALL_TOGETHER, 1.0)

    def _try(self, option: Option) -> Steps[None]:
        on, off = self._chosen | {option.name}, self._chosen - {option.name}
        if option.name not in self._workable(on):
            return
        # These go off with it, and their gain is not its own.
        dependents = self._workable(on) - self._workable(off) - {option.name}
        with_it: list[StepTimes] = []
        without: list[StepTimes] = []
        if option.alternates:
            for turns in range(1, MAX_TURNS + 1):
                with_it += yield from self._turn(on)
                if option.failure:
                    return
                without += yield from self._turn(off)
                if _is_clear(option, with_it, without, turns):
                    break
        else:
            later_plain = self._plain[len(self._plain) // 2 :]  # with fewer page faults from growing memory
            without = later_plain if option.is_likely else (yield from self._turn(off, ONE_WAY_TURNS))
            while not (option.failure or option.has_taken_effect()):
                yield self._workable(on)
            with_it = yield from self._turn(on, 1 if option.is_likely else ONE_WAY_TURNS)
        if option.failure:
            return
        gain = gain_of(option, with_it, without)
        if dependents and gain < option.min_gain:  # they have gained less than it has lost
            self.gains |= dict.fromkeys(dependents, gain)
            self._chosen -= dependents
        else:
            gain /= math.prod(self.gains.get(name, 1.0) for name in dependents)
        self.gains[option.name] = gain
        self.measured.add(option.name)
        if self._is_kept(option):
            self._chosen.add(option.name)
            self._latest = with_it
        else:
            self._chosen.discard(option.name)
            self._latest = without

    def _turn(self, names: frozenset[str] | set[str], length: int = 1) -> Steps[list[StepTimes]]:
        """Times steps with these options. One that builds, checks or fills caches does not count."""
        timed: list[StepTimes] = []
        while sum(each.step for each in timed) < length * TURN_SECONDS or len(timed) < length:
            options = self._workable(names)
            is_cold, has_switched = not options <= self._warm, options != self._last
            times = yield self._switch_to(options)
            if times and not is_cold and not (has_switched and times.step < LONG_STEP_SECONDS):
                timed.append(times)
            if len(timed) >= length * MAX_TURN_STEPS:
                break
        return timed

    def _switch_to(self, names: frozenset[str]) -> frozenset[str]:
        self._last = self._workable(names)
        self._warm |= self._last
        return self._last

    def _workable(self, names: frozenset[str] | set[str]) -> frozenset[str]:
        sound = [option for option in self._options if option.name in names and not option.failure]
        available = {"", *(option.name for option in sound)}
        return frozenset(option.name for option in sound if option.needs in available)


def gain_of(option: Option, with_it: Sequence[StepTimes], without: Sequence[StepTimes]) -> float:
    """Returns how much faster a whole step is for what the option saves in its own part of it."""
    # Batches from workers come in bursts, and system time is counted in ticks. A median would miss both.
    average = _median if option.alternates else _mean
    before, after = average(without), average(with_it)
    saved: float = getattr(before, option.part) - getattr(after, option.part)
    return before.step / max(before.step - saved, before.step / 100)


def _is_clear(option: Option, with_it: Sequence[StepTimes], without: Sequence[StepTimes], turns: int) -> bool:
    """Whether more turns would hardly change the verdict."""
    before = _median(without)
    noise = NOISE * float(getattr(before, option.part)) / before.step / turns
    margin = math.log(gain_of(option, with_it, without) / option.min_gain)
    is_surprise = option.is_likely and margin < 0  # one disturbed turn must not cost the whole run its gain
    return abs(margin) > noise and not (is_surprise and turns == 1)


def _median(times: Sequence[StepTimes]) -> StepTimes:
    return StepTimes(*map(statistics.median, zip(*times, strict=True)))


def _mean(times: Sequence[StepTimes]) -> StepTimes:
    return StepTimes(*map(statistics.fmean, zip(*times, strict=True)))
