"""From a draft to a plan: by trials where they may be made, and by rules where not."""

import dataclasses

from abreast.data.cache import CacheShare
from abreast.diagnosis.finding import flags_text
from abreast.engine.orders import Work
from abreast.engine.team import Team
from abreast.events import Listener, Note
from abreast.plan import Decision, Pins, Plan
from abreast.planner.choose import choose_plan, with_resident_data, with_scorer
from abreast.planner.draft import Draft
from abreast.planner.memory import Memory
from abreast.planner.trials import LiveTrials
from abreast.planner.tuning import Tuner, plainest
from abreast.runs.folder import ModelSize, PlanRecord


@dataclasses.dataclass(frozen=True)
class Planned:
    plan: Plan
    decisions: tuple[Decision, ...] = ()
    seconds: float = 0.0  # that trials took

    def record(self, pins: Pins, draft: Draft) -> PlanRecord:
        """It names no other program: a run folder gets passed around."""
        gpus = tuple(
            dataclasses.replace(gpu, card=gpu.card and dataclasses.replace(gpu.card, users=None))
            for gpu in draft.machine.gpus
        )
        return PlanRecord(
            **vars(self.plan),
            pins=pins,
            decisions=self.decisions,
            machine=dataclasses.replace(draft.machine, gpus=gpus),
            model=ModelSize(draft.model.trained_bytes, draft.model.live_norm),
        )


def with_winners(pins: Pins, draft: Draft, tell: Listener) -> Pins:
    """What `why --try` has found stands for whatever the command leaves unset."""
    if pins.tune is not None or pins.exact:
        return pins
    winners = Memory(draft).winners()
    merged = pins.over(winners)
    if used := {
        name: value for name, value in winners.items() if getattr(merged, name) != getattr(pins, name)
    }:
        tell(
            Note(f"Using what `abreast why --try` found to be faster: {flags_text(used)}. --tune forgets it.")
        )
    return merged


def ruled_plan(pins: Pins, draft: Draft) -> Plan:
    plan = choose_plan(pins, draft.machine, draft.devices, draft.model, len(draft.recipe.slices))
    return with_scorer(with_resident_data(plan, pins, draft), pins, draft)


def make_plan(team: Team, pins: Pins, draft: Draft, cache: CacheShare | None, tell: Listener) -> Planned:
    ruled = ruled_plan(pins, draft)
    if pins.exact or pins.tune is False:
        return Planned(ruled)
    # A pinned compiler is left out of the trials, each of which would start it again.
    start = dataclasses.replace(plainest(ruled, pins), compile=False)
    memory = Memory(draft, afresh=bool(pins.tune))
    trials = LiveTrials(team, draft, Work(start, draft.recipe, draft.dataset, cache), memory, tell)
    tuner = Tuner(start, pins, draft, trials)
    tuner.tune()
    plan = dataclasses.replace(tuner.plan, compile=tuner.plan.compile or ruled.compile)
    plan = with_scorer(with_resident_data(plan, pins, draft), pins, draft)
    return Planned(plan, tuple(tuner.decisions), trials.seconds)
