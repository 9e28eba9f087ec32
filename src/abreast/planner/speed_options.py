"""The table of speed options. The rules, the trials, the refusals and the plan's text all read it.

To add an option, give `Plan` and `PlanOverrides` a field of the same name, add a row to `SPEED_OPTIONS`, and
have the engine or the kernels act on the plan's field.
"""

import dataclasses
import importlib.util
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from abreast.config.errors import InputError
from abreast.config.plan import Decision, Plan, PlanOverrides
from abreast.config.recipe import Recipe
from abreast.config.settings import flag
from abreast.hardware.machine import Machine
from abreast.models.facts import ModelFacts
from abreast.planner.compilation import LIKELY_GAIN, compile_seconds, input_shapes
from abreast.planner.job import Devices, ResolvedJob
from abreast.planner.loader_workers import can_use_workers
from abreast.tasks.table import task_spec

MIN_PRECISION_GAIN = 1.1  # a lower precision rounds more, so it must gain more than other options
LIKELY_INT8_GAIN = 1.5
INT8_SET_UP_SECONDS = 3.0  # to build the kernel, quantize the weights and check the result

_CHANGING_SHAPES = "the shapes within a step change with the data"

Value = str | bool | int


@dataclass(frozen=True)
class Context:
    """The facts that decide whether an option applies."""

    overrides: PlanOverrides
    machine: Machine
    devices: Devices
    model: ModelFacts
    recipe: Recipe | None = None  # None where only the model matters, as in inference
    image_shapes: int = 1

    @classmethod
    def of(cls, overrides: PlanOverrides, job: ResolvedJob) -> Self:
        return cls(overrides, job.machine, job.devices, job.model_facts, job.recipe, job.image_shapes)


@dataclass(frozen=True)
class Candidate:
    """A plan to time against the best so far, from which it differs by one option."""

    option: str  # as a `Decision` names it
    plan: Plan
    min_gain: float = 1.03
    # The largest share of a step that it could save, given the shares of the update and of the all-reduce.
    max_saving: Callable[[float, float], float] = lambda update, all_reduce: 1.0
    extra_seconds: float = 0.0  # that it is expected to take to set up, beyond a usual trial
    likely_gain: float = 1.0  # on the slices. It is tried, whatever the budget, if that repays the set-up
    kept_unless_slower: bool = False  # it need not prove a gain
    always_tried: bool = False  # even when the time for trials is used up
    must_repay_trial: bool = False  # even when there is time left for trials
    removes_option: bool = False  # the best so far has the option, and this plan shows what it is worth


# A candidate to time, or the decision that an option gets no trial.
Proposals = Iterator[Candidate | Decision]
Proposer = Callable[["SpeedOption", Plan, Context], Proposals]


@dataclass(frozen=True, kw_only=True)
class SpeedOption:
    """One row of the table: a switch, a count, or a choice among values such as the precision."""

    field: str  # of `Plan` and `PlanOverrides`, and so also the flag
    off: Value = False

    # Its texts. A choice among values goes by its value, so it needs only the title.
    title: str  # begins the sentence "... cannot be used"
    name: str = ""  # in a `Decision`, and so in plan.json
    label: str = ""  # in the line that describes a plan

    # When it applies.
    obstacle: Callable[[Context], str] = lambda context: ""  # why it cannot be used, if it cannot
    exact_conflict: str = ""  # what --exact does instead, if the two do not go together
    works_on_mps: bool = False
    needs_channels_last: bool = False
    # It keeps a second copy of something, or treats the model as one piece. So it rules out sharding, and
    # only its flag switches it on when memory is tight.
    needs_spare_memory: bool = False
    allows_activation_checkpointing: bool = True
    same_on_all_machines: bool = True  # the machines of one run follow one machine's flag

    # How it is switched on without its flag.
    by_rule: Callable[[Context], Value] | None = None  # its value where no trial decides
    trials: Mapping[int, Proposer] = dataclasses.field(default_factory=dict)  # by position in the search
    affects_step: bool = True  # if not, trials ignore it, and it is set once the rest of the plan is

    # How it is checked.
    changes_numerics: bool = True  # of the outputs or the gradient, so it is compared with the reference plan
    off_after_failure: bool = False  # when a replica fails, the run goes on without it

    @property
    def flag(self) -> str:
        return flag(self.field)

    @property
    def is_switch(self) -> bool:
        return self.off is False

    def value_in(self, plan: Plan) -> Value:
        value: Value = getattr(plan, self.field)
        return value

    def override_in(self, overrides: PlanOverrides) -> Value | None:
        value: Value | None = getattr(overrides, self.field)
        return value

    def name_in(self, plan: Plan) -> str:
        """What a `Decision` calls this option, as the plan has it."""
        return self.name if self.is_switch else str(self.value_in(plan))

    def set_in(self, plan: Plan, value: Value) -> Plan:
        """Returns the plan with this value, and with the layout that the value needs."""
        changes: dict[str, Any] = {self.field: value}
        if value and self.needs_channels_last:
            changes["layout"] = "channels-last"
        return dataclasses.replace(plan, **changes)


@dataclass(frozen=True)
class Toggle:
    """The usual trial of a switch: the best plan so far, with the switch flipped."""

    when: Callable[[Context], bool]  # otherwise there is no trial, and no decision to report

    def __call__(self, option: SpeedOption, plan: Plan, context: Context) -> Proposals:
        is_on = bool(option.value_in(plan))
        if not self.when(context):
            return
        if reason := option.obstacle(context):
            yield Decision(option.name, False, reason=reason)
            return
        yield Candidate(option.name, option.set_in(plan, not is_on), removes_option=is_on)


def fastest_precision(machine: Machine, devices: Devices) -> str:
    if not devices.gpus:
        return "bf16" if machine.bf16 else "fp32"
    if devices.kind == "mps":  # it has no fp64, so no trial could check a lower precision
        return "fp32"
    # Tensor cores came with capability 7, and bf16 with 8. Older GPUs only emulate them.
    oldest = min(gpu.capability for gpu in devices.gpus)
    # The GTX 16 series is capability 7.5 without tensor cores, and is known to give NaN in fp16.
    if oldest < (7, 0) or any("GTX 16" in gpu.name for gpu in devices.gpus):
        return "fp32"
    return "bf16" if oldest >= (8, 0) else "fp16"


def has_tf32(devices: Devices) -> bool:
    return devices.kind == "cuda" and all(gpu.capability >= (8, 0) for gpu in devices.gpus)


def _precision_obstacle(context: Context) -> str:
    if context.overrides.precision == "tf32" and not has_tf32(context.devices):
        return "tf32 needs NVIDIA GPUs from Ampere on"
    return ""


def _precision_by_rule(context: Context) -> str:
    return "fp32" if context.overrides.exact else fastest_precision(context.machine, context.devices)


def _try_low_precision(option: SpeedOption, plan: Plan, context: Context) -> Proposals:
    low = fastest_precision(context.machine, context.devices)
    if low == "fp32":
        yield Decision("lower precision", False, reason="this hardware would emulate it")
        return
    is_on = plan.precision == low
    yield Candidate(
        low, option.set_in(plan, "fp32" if is_on else low), MIN_PRECISION_GAIN, removes_option=is_on
    )


def _try_tf32(option: SpeedOption, plan: Plan, context: Context) -> Proposals:
    """tf32 keeps three bits more than bf16, so it may suit a model that bf16 does not."""
    if plan.precision == "fp32" and has_tf32(context.devices):
        yield Candidate("tf32", option.set_in(plan, "tf32"), MIN_PRECISION_GAIN)


def _layout_obstacle(context: Context) -> str:
    return "" if context.model.takes_channels_last else "the model fails in it, often at a `view`"


def _layout_by_rule(context: Context) -> str:
    # On MPS, batch norm's backward pass fails in channels-last memory in many of torch's releases.
    return "contiguous" if context.devices.kind == "mps" else "channels-last"


def _try_layout(option: SpeedOption, plan: Plan, context: Context) -> Proposals:
    if any(other.needs_channels_last for other in enabled_switches(plan)):
        return
    if option.obstacle(context):
        yield Decision("channels-last", False, reason="the model fails in it")
        return
    is_on = plan.layout == "channels-last"
    flipped = option.set_in(plan, "contiguous" if is_on else "channels-last")
    yield Candidate("channels-last", flipped, removes_option=is_on)


def _kernels_obstacle(context: Context) -> str:
    overrides = context.overrides
    if context.devices.gpus:
        return "they are for a CPU"
    if overrides.exact:
        return "--exact uses only torch's"
    if overrides.layout == "contiguous":
        return "they need channels-last memory"
    if overrides.precision == "fp16":
        return "they are not for fp16"
    if not context.machine.compiler:
        return "they need Linux and g++"
    return ""


def _suits_kernels(context: Context) -> bool:
    return not context.devices.gpus and context.model.takes_channels_last


def _suits_winograd(context: Context) -> bool:
    model = context.model
    return "winograd" in model.usable_kernels and model.takes_channels_last and not _kernels_obstacle(context)


def _winograd_by_rule(context: Context) -> bool:
    """Against the processor's own matrix unit, Winograd must win a trial."""
    uses_matrix_unit = context.machine.amx and context.overrides.precision == "bf16"
    return _suits_winograd(context) and not uses_matrix_unit


def _int8_obstacle(context: Context) -> str:
    overrides = context.overrides
    if reason := _kernels_obstacle(context):
        return reason
    if not context.machine.avx2:
        return "they need an x86 processor with AVX2"
    if not _has_int8_layers(context):
        return "they are for frozen linear layers and convolutions of 64 channels or more, as with --freeze"
    if overrides.precision == "fp64":
        return "they are not for fp64"
    return "they do not go with --compile" if overrides.compile else ""


def _has_int8_layers(context: Context) -> bool:
    takes_images = context.model.takes_channels_last and (not context.recipe or context.recipe.has_images)
    return takes_images and "int8" in context.model.usable_kernels


def _try_int8(option: SpeedOption, plan: Plan, context: Context) -> Proposals:
    """Whoever names a precision means it for the whole model."""
    if context.devices.gpus or context.overrides.precision or not _has_int8_layers(context):
        return
    if reason := option.obstacle(context):
        yield Decision(option.name, False, reason=reason)
        return
    if context.overrides.winograd is False and "winograd" in context.model.usable_kernels:
        yield Decision(option.name, False, reason="they use Winograd's algorithm, and --no-winograd is given")
        return
    yield Candidate(
        option.name,
        option.set_in(plan, True),
        MIN_PRECISION_GAIN,
        extra_seconds=INT8_SET_UP_SECONDS,
        likely_gain=LIKELY_INT8_GAIN,
        must_repay_trial=True,
    )


def flags_allow_int8(overrides: PlanOverrides) -> bool:
    """Whether the planner is free to try int8 on a convnet."""
    is_turned_off = False in (overrides.tune, overrides.int8, overrides.winograd)
    return not (is_turned_off or overrides.precision or overrides.compile)


def int8_warning(plan: Plan, overrides: PlanOverrides) -> str:
    """Returns what a user must know if int8 goes against another of their flags, or else ""."""
    if plan.int8 and overrides.winograd is False:
        return "--no-winograd has no effect on the layers in int8. Add --no-int8 to do without those."
    return ""


def _compile_obstacle(context: Context) -> str:
    if context.model.fixed_shape_modules and context.recipe:
        is_unknown = context.recipe.image.fit == "keep" and context.recipe.data.frames
        return "a renderer's frames may have any shape, unless you give --fit squash" if is_unknown else ""
    return _CHANGING_SHAPES if context.model.has_dynamic_shapes else ""


def _try_compile(option: SpeedOption, plan: Plan, context: Context) -> Proposals:
    if context.recipe and not (plan.int8 or option.obstacle(context)):
        shapes = input_shapes(context.recipe, context.image_shapes)
        seconds = compile_seconds(plan, context.recipe, context.model) * shapes
        compiled = option.set_in(plan, True)
        yield Candidate(
            option.name, compiled, extra_seconds=seconds, likely_gain=LIKELY_GAIN[plan.device_kind]
        )


def _graphs_obstacle(context: Context) -> str:
    """Why training steps cannot be captured, as far as is known without trying."""
    if not context.recipe:
        return ""
    if not context.devices.gpus:
        return "they need a GPU"
    if context.model.has_dynamic_shapes:
        return _CHANGING_SHAPES
    return "" if context.recipe.has_images else "they would replay your step without running its Python"


def _graphs_by_rule(context: Context) -> bool:
    """They cost little where they gain nothing. But a user's code may depend on state that they freeze."""
    recipe = context.recipe
    if not recipe or _code_in_graphs(recipe):
        return False
    return context.devices.kind == "cuda" and not context.overrides.exact


def _code_in_graphs(recipe: Recipe) -> str:
    return " and ".join(key for key in ("model", "loss") if key in recipe.user_code)


def graphs_warning(plan: Plan, overrides: PlanOverrides, recipe: Recipe) -> str:
    """Returns what a user must know if a trial has chosen CUDA graphs for code of theirs, or else ""."""
    if not (plan.graphs and not overrides.graphs and (code := _code_in_graphs(recipe))):
        return ""
    return (
        f"CUDA graphs replay the kernels of your {code} without running the Python. If that depends on a "
        "value that changes during the run, such as a counter or a schedule, add --no-graphs."
    )


def _try_graphs(option: SpeedOption, plan: Plan, context: Context) -> Proposals:
    if plan.graphs or not context.devices.gpus:
        return
    if reason := option.obstacle(context):
        yield Decision(option.name, False, reason=reason)
    else:
        yield Candidate(option.name, option.set_in(plan, True), always_tried=True)


def _bf16_gradients_obstacle(context: Context) -> str:
    return "" if context.overrides.exchange in (None, "all-reduce") else "they are for --exchange all-reduce"


def _gpu_decode_obstacle(context: Context) -> str:
    recipe = context.recipe
    if context.devices.kind != "cuda":
        return "it needs an NVIDIA GPU"
    if recipe and not (
        recipe.augment.mode == "crop"
        and task_spec(recipe.task).can_be_resident(recipe)
        and not recipe.trains_on_dataset
    ):
        return "it is for --augment crop on RGB files, without boxes or code of yours"
    if context.overrides.resident:
        return "--resident keeps images that the host has decoded"
    if not importlib.util.find_spec("torchcodec"):
        return "it needs TorchCodec, from `pip install torchcodec`"
    return ""


def _workers_obstacle(context: Context) -> str:
    if context.recipe and not can_use_workers(context.recipe):
        return "they are for a torch Dataset or a --transform, without a renderer"
    return ""


# A row's rule sees the values of the rows above it. The positions of the trials share one scale with
# those in `tuner.search_order`.
SPEED_OPTIONS = (
    SpeedOption(
        field="precision",
        off="fp32",
        title="This precision",
        obstacle=_precision_obstacle,
        works_on_mps=True,
        same_on_all_machines=False,  # they agree on it separately, by what their hardware has
        by_rule=_precision_by_rule,
        trials={30: _try_low_precision, 35: _try_tf32},
    ),
    SpeedOption(
        field="layout",
        off="contiguous",
        title="Channels-last memory",
        obstacle=_layout_obstacle,
        works_on_mps=True,
        by_rule=_layout_by_rule,
        trials={60: _try_layout},
    ),
    SpeedOption(
        field="kernels",
        title="Our own kernels",
        name="own kernels",
        label="own kernels",
        obstacle=_kernels_obstacle,
        needs_channels_last=True,
        needs_spare_memory=True,
        by_rule=_suits_kernels,
        trials={50: Toggle(when=_suits_kernels)},
    ),
    SpeedOption(
        field="winograd",
        title="Winograd convolutions",
        name="Winograd",
        label="Winograd",
        obstacle=_kernels_obstacle,
        needs_channels_last=True,
        needs_spare_memory=True,
        by_rule=_winograd_by_rule,
        trials={40: Toggle(when=_suits_winograd)},
    ),
    SpeedOption(
        field="int8",
        title="int8 layers",
        name="int8 layers",
        label="frozen layers in int8",
        obstacle=_int8_obstacle,
        exact_conflict="uses torch's own kernels",
        needs_channels_last=True,
        needs_spare_memory=True,
        allows_activation_checkpointing=False,
        trials={15: _try_int8},  # after what the rules switch on, which is what it has to beat
    ),
    SpeedOption(
        field="compile",
        title="torch.compile",
        name="compiling",
        label="compiled",
        obstacle=_compile_obstacle,
        exact_conflict="uses torch's own kernels",
        needs_spare_memory=True,
        allows_activation_checkpointing=False,
        trials={100: _try_compile},
        off_after_failure=True,
    ),
    SpeedOption(
        field="graphs",
        title="CUDA graphs",
        name="CUDA graphs",
        label="CUDA graphs",
        obstacle=_graphs_obstacle,
        needs_spare_memory=True,
        allows_activation_checkpointing=False,
        by_rule=_graphs_by_rule,
        # Early, because a GPU that waits for Python shows no other option's gain; and again at the end.
        trials={20: _try_graphs, 110: _try_graphs},
        off_after_failure=True,
    ),
    SpeedOption(
        field="bf16_gradients",  # the plan's line shows it with the all-reduce
        title="bf16 gradients",
        obstacle=_bf16_gradients_obstacle,
        exact_conflict="sums the slices without rounding them",
        works_on_mps=True,
        changes_numerics=False,
    ),
    SpeedOption(
        field="resident",  # `rules.with_resident_data` sets it
        title="Resident images",
        label="images on the device",
        exact_conflict="augments on the host",
        same_on_all_machines=False,
        affects_step=False,
        changes_numerics=False,
    ),
    SpeedOption(
        field="gpu_decode",  # the tuner tries it last, once the speed of a step is known
        title="Decoding on the GPU",
        name="decoding on the GPU",
        label="JPEGs decoded on the GPU",
        obstacle=_gpu_decode_obstacle,
        exact_conflict="decodes on the host",
        affects_step=False,
        changes_numerics=False,  # its trial compares the pixels instead
        off_after_failure=True,
    ),
    SpeedOption(
        field="loader_workers",  # `planner.loader_workers` sets it
        off=0,
        title="Loader workers",
        obstacle=_workers_obstacle,
        works_on_mps=True,
        same_on_all_machines=False,
        affects_step=False,
        changes_numerics=False,
    ),
)


def values_by_rule(context: Context) -> dict[str, Any]:
    """Returns each option's value by field: its flag's, or else its rule's. Refuses unusable flags."""
    values: dict[str, Any] = {}
    for option in SPEED_OPTIONS:
        value = option.override_in(context.overrides)
        if value and option.exact_conflict and context.overrides.exact:
            raise InputError(f"--exact {option.exact_conflict}. Leave out {option.flag}.")
        obstacle = option.obstacle(context)
        if value is None:
            value = option.by_rule(context) if option.by_rule and not obstacle else option.off
        elif value != option.off and obstacle:
            raise InputError(f"{option.title} cannot be used: {obstacle}. Leave out {option.flag}.")
        if option.affects_step:
            values[option.field] = value
            context = dataclasses.replace(context, overrides=dataclasses.replace(context.overrides, **values))
    return values


def reference_plan(plan: Plan, precision: str) -> Plan:
    """Returns the plan in this precision, without any other option that changes its numerics."""
    for option in SPEED_OPTIONS:
        if option.changes_numerics:
            plan = option.set_in(plan, option.off)
    return dataclasses.replace(plan, precision=precision)


def enabled_switches(plan: Plan) -> list[SpeedOption]:
    return [option for option in SPEED_OPTIONS if option.is_switch and option.value_in(plan)]


def given_switches(overrides: PlanOverrides) -> list[SpeedOption]:
    """Returns the switches that the user has turned on."""
    return [option for option in SPEED_OPTIONS if option.is_switch and option.override_in(overrides)]


def switch_named(field: str) -> SpeedOption:
    return next(option for option in SPEED_OPTIONS if option.field == field)


def allows_activation_checkpointing(overrides: PlanOverrides) -> bool:
    return all(option.allows_activation_checkpointing for option in given_switches(overrides))


def switch_labels(plan: Plan) -> list[str]:
    """Returns the words for the plan's switches, for the line that describes it."""
    return [option.label for option in enabled_switches(plan) if option.label]


def disabled_switches(plan: Plan) -> dict[str, Any]:
    """Returns the overrides that keep the rules from switching on what this plan has off."""
    switches = (option for option in SPEED_OPTIONS if option.is_switch)
    return {option.field: False for option in switches if not option.value_in(plan)}
