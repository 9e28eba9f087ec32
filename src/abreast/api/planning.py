"""From a draft to a plan: by trials where they may be made, and by rules where not."""

import dataclasses

from abreast.data.cache import CacheShare
from abreast.diagnosis.finding import flags_text
from abreast.engine.orders import Work
from abreast.engine.team import Team
from abreast.errors import InputError, ReplicaError, RunError
from abreast.events import Listener, Note
from abreast.plan import Decision, Pins, Plan
from abreast.planner.arrangements import arrangement_text, arrangements, room_of
from abreast.planner.choose import (
    against_graphs,
    choose_plan,
    with_kernel_search,
    with_resident_data,
    with_scorer,
)
from abreast.planner.draft import Draft
from abreast.planner.memory import Memory
from abreast.planner.rendering import with_renderers
from abreast.planner.trials import LiveTrials, run_seconds
from abreast.planner.tuning import Tuner, plainest
from abreast.recipe import Recipe
from abreast.runs.checkpoints import Checkpoint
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
            devices=draft.devices.count,
            model=ModelSize(draft.model.trained_bytes, draft.model.live_norm),
        )


def with_winners(pins: Pins, draft: Draft, tell: Listener) -> Pins:
    """What `why --try` has found stands for whatever the command leaves unset."""
    if pins.tune is not None or pins.exact:
        return pins
    # A winner must neither change the result nor work against a flag.
    barred = {
        "eval_every": draft.recipe.patience,
        "replicas": pins.threads or pins.shard or pins.memory_limit,
        "threads": pins.replicas,
        "exchange": pins.bf16_gradients
        or draft.devices.gpus
        or pins.shard
        or pins.memory_limit
        or draft.recipe.needs_whole_weights,
    }
    winners = {name: value for name, value in Memory(draft).winners().items() if not barred.get(name)}
    merged = pins.over(winners)
    if used := {
        name: value for name, value in winners.items() if getattr(merged, name) != getattr(pins, name)
    }:
        tell(
            Note(f"Using what `abreast why --try` found to be faster: {flags_text(used)}. --tune forgets it.")
        )
    return merged


def with_whole_weights(pins: Pins, recipe: Recipe) -> Pins:
    if not recipe.needs_whole_weights:
        return pins
    if pins.shard or pins.exchange == "host":
        name = "Muon" if recipe.optimizer == "muon" else "An optimizer of your own"
        raise InputError(f"{name} needs whole weights. Leave out --shard and --exchange host.")
    return pins.over({"shard": False})


def ruled_plan(pins: Pins, draft: Draft) -> Plan:
    return _ruled_plans(pins, draft)[0]


def _ruled_plans(pins: Pins, draft: Draft, most_replicas: int = 0) -> list[Plan]:
    pins = with_whole_weights(pins, draft.recipe)
    if pins.graphs and (reason := against_graphs(draft)):
        raise InputError(f"CUDA graphs cannot be used: {reason}. Leave out --graphs.")
    plan = choose_plan(
        pins, draft.machine, draft.devices, draft.model, most_replicas or len(draft.recipe.slices)
    )
    plan = with_kernel_search(plan, draft)
    room = room_of(plan, pins, draft)
    try:
        fitting = arrangements(plan, pins, draft, room)
    except InputError as refusal:
        if plan.on_gpus or pins.replicas or plan.replicas == 1 or room == pins.memory_limit:
            raise
        try:  # a CPU's replicas divide one memory
            return _ruled_plans(pins, draft, plan.replicas // 2)
        except InputError:
            raise refusal from None
    return [_completed(arranged, pins, draft) for arranged in fitting]


def make_plan(
    team: Team,
    pins: Pins,
    draft: Draft,
    cache: CacheShare | None,
    tell: Listener,
    resumed: Checkpoint | None = None,
) -> Planned:
    ruled, *others = _ruled_plans(pins, draft)
    steps_left = draft.recipe.steps - (resumed.step if resumed else draft.recipe.init_step)
    has_fp64 = ruled.device_kind != "mps"  # against which an option must prove itself
    if pins.exact or pins.tune is False or steps_left <= 0 or not has_fp64:
        return Planned(ruled)
    memory = Memory(draft, afresh=bool(pins.tune))

    def trials_from(start: Plan) -> LiveTrials:
        work = Work(start, draft.recipe, draft.dataset, cache, resumed.path if resumed else None)
        return LiveTrials(team, draft, work, memory, tell, whole=start.frugal)

    if ruled.frugal:  # the speed options' trials would not fit
        return _cheapest(team, {plan: trials_from(plan) for plan in (ruled, *others)}, draft)
    # A pinned compiler is left out of the trials, each of which would start it again.
    start = dataclasses.replace(plainest(ruled, pins), compile=False)
    trials = trials_from(start)
    rest = dataclasses.replace(draft, recipe=dataclasses.replace(draft.recipe, steps=steps_left))
    tuner = Tuner(start, pins, rest, trials)
    try:
        tuner.tune()
    except ReplicaError as error:
        if error.kind != "memory" or start.precision == ruled.precision:
            raise
        team.restart()  # a slice that does not fit in fp32 may well fit in half the bytes
        return make_plan(
            team, dataclasses.replace(pins, precision=ruled.precision), draft, cache, tell, resumed
        )
    plan = dataclasses.replace(tuner.plan, compile=tuner.plan.compile or ruled.compile)
    if tuner.host_keeps_up:  # and then augmenting costs the GPU nothing
        pins = pins.over({"resident": False})
    return Planned(
        _completed(plan, pins, draft, tuner.images_per_second), tuple(tuner.decisions), trials.seconds
    )


def _cheapest(team: Team, trials: dict[Plan, LiveTrials], draft: Draft) -> Planned:
    decisions = [
        Decision("trials of precision and layout", False, reason="memory is tight, so those are by rule")
    ]
    seconds = {}
    for plan, own in trials.items() if len(trials) > 1 else ():
        try:
            seconds[plan] = min(run_seconds(draft, plan, own.time(plan)))
        except RunError as error:
            team.restart()
            gist = error.gist if isinstance(error, ReplicaError) else error
            decisions.append(Decision(arrangement_text(plan), False, reason=f"it failed: {gist}"))
    best, *losers = sorted(seconds, key=seconds.__getitem__) or [next(iter(trials))]
    decisions += [Decision(arrangement_text(p), False, seconds[best] / seconds[p], "slower") for p in losers]
    return Planned(best, tuple(decisions), sum(own.seconds for own in trials.values()))


def _completed(plan: Plan, pins: Pins, draft: Draft, images_per_second: float | None = None) -> Plan:
    """With the parts that follow from the rest."""
    plan = with_renderers(with_resident_data(plan, pins, draft), pins, draft, images_per_second)
    return with_scorer(plan, pins, draft)
