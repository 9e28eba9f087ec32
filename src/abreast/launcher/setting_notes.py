"""What a new run says of its settings: which were given and have no effect, and what is added unasked.

`data.summary` does the same for the data settings, and the replicas for what only they can see.
"""

import re
from collections.abc import Iterator, Mapping

from abreast.config.overrides import RecipeOverrides
from abreast.config.plan import Plan, PlanOverrides
from abreast.config.recipe import Recipe
from abreast.config.sections import FineTuningConfig, ScheduleConfig
from abreast.config.settings import flag, flatten, settings_of
from abreast.config.train_config import RUN_SETTINGS, TrainConfig
from abreast.config.wording import count, listed
from abreast.data.provenance import first_few
from abreast.data.survey import DataFacts
from abreast.data.user_code import is_python_object
from abreast.models.facts import ModelFacts
from abreast.optim.table import OPTIMIZERS
from abreast.planner.speed_options import int8_warning
from abreast.runs.events import Note
from abreast.runs.recipe_file import is_whole_recipe
from abreast.tasks.table import TASKS

_SCHEDULES_BY_SETTING = {
    "decay_steps": ("step", "exponential", "linear"),
    "decay_rate": ("step", "exponential"),
    "end_lr": ("linear",),
}
_FOR_VALIDATION = ("metric", "metric_mode", "metrics", "patience", "eval_every", "scoring", "adjust_logits")
_FOR_SEVERAL_REPLICAS = ("exchange", "bf16_gradients", "rebalance")
_FOR_TRAINING = (
    *RUN_SETTINGS,
    *_FOR_SEVERAL_REPLICAS,
    *("precision", "compile", "graphs", "recompute", "shard", "memory_limit", "log_placement", "tune"),
    *("scoring", "cache_size", "resident", "gpu_decode", "loader_workers"),
)
_AUGMENT_NAMES = {"crop": "random crops", "shift": "random shifts", "zoom": "random zooms"}
_SOUNDS_LIKE_AN_ERROR = re.compile(
    r"loss|err|dist|nll|(?<![a-z])(r?mse|mae|mape|ece)(?![a-z])", re.IGNORECASE
)


def setting_notes(config: TrainConfig, recipe: Recipe, data: DataFacts, model: ModelFacts) -> Iterator[Note]:
    """`config` is what the user has given, and `recipe` is what has been made of it."""
    if not is_whole_recipe(config.recipe):  # which spells out every setting, whether it is used or not
        given = {*config.recipe, *(key for key, value in config.plan_and_run().items() if value is not None)}
        if config.recipe.get("fine_tune_steps") == 0:  # which is what has turned fine-tuning off
            given.remove("fine_tune_steps")
        reasons = _reasons_for_no_effect(recipe, data)
        yield from _no_effect({key: reason for key, reason in reasons.items() if key in given})
        yield from _added_to_images(config.recipe, recipe, data)
        yield from _added_to_training(config.recipe, recipe)
        yield from _about_head(config.recipe, recipe)
    yield from _about_metric(recipe, data)
    yield from _about_model(recipe, model)


def plan_notes(overrides: PlanOverrides, plan: Plan) -> Iterator[Note]:
    given = (key for key in _FOR_SEVERAL_REPLICAS if getattr(overrides, key) and plan.replicas == 1)
    yield from _no_effect(dict.fromkeys(given, "there is only one replica"))
    if warning := int8_warning(plan, overrides):
        yield Note(warning)


def inference_notes(given: Mapping[str, object]) -> Iterator[Note]:
    """For the methods of `abreast.Run`, which take more settings than the commands do."""
    return _no_effect({key: "nothing is trained here" for key in given if key in _FOR_TRAINING})


def _no_effect(reasons: Mapping[str, str]) -> Iterator[Note]:
    """Settings with the same reason share a line."""
    for reason in dict.fromkeys(reasons.values()):
        flags = [flag(key) for key in reasons if reasons[key] == reason]
        yield Note(f"{listed(flags)} {'has' if len(flags) == 1 else 'have'} no effect, because {reason}.")


def _reasons_for_no_effect(recipe: Recipe, data: DataFacts) -> dict[str, str]:
    """The settings that this recipe does not read, each with the reason."""
    reasons = _unread_by_loss(recipe) | _unread_by_optimizer(recipe) | _unread_by_schedule(recipe.schedule)
    if not recipe.fine_tuning.is_on:
        keys = settings_of(FineTuningConfig).keys() - {"fine_tune"}
        reasons |= dict.fromkeys(sorted(keys), "--fine-tune is off")
    if not {recipe.augment.mode, recipe.fine_tuning.augment} & {"crop", "zoom"}:
        reasons["min_crop"] = f"--augment is {recipe.augment.mode}"
    if recipe.image.has_preprocessing:
        reasons |= dict.fromkeys(
            ("min_crop", "interpolation", "centre"), "--preprocessing resizes the images"
        )
    if not (recipe.model.trainable or "model" in recipe.user_code):
        reasons["frozen_layers_run"] = "--trainable is not given"
    if not data.val_images:
        reasons |= dict.fromkeys(_FOR_VALIDATION, "there are no validation images")
    return reasons


def _unread_by_loss(recipe: Recipe) -> dict[str, str]:
    own = TASKS[recipe.task].loss_settings
    others = (key for spec in TASKS.values() for key in spec.loss_settings if key not in own)
    reasons = dict.fromkeys(others, f"--task {recipe.task} has another loss")
    if recipe.user_code.keys() & {"loss", "step"}:
        reasons = dict.fromkeys((*reasons, *own), "the loss is your own")
        reasons.pop("loss", None)
    return reasons


def _unread_by_optimizer(recipe: Recipe) -> dict[str, str]:
    spec = OPTIMIZERS.get(recipe.optimizer.name)
    keys = (
        key for each in OPTIMIZERS.values() for key in each.settings if not (spec and key in spec.settings)
    )
    return dict.fromkeys(keys, f"the optimizer is {recipe.optimizer.name if spec else 'your own'}")


def _unread_by_schedule(schedule: ScheduleConfig) -> dict[str, str]:
    if schedule.scheduler:
        keys = (key for key in settings_of(ScheduleConfig) if key not in ("lr", "scheduler"))
        return dict.fromkeys(keys, "your scheduler sets the learning rate")
    keys = (key for key, schedules in _SCHEDULES_BY_SETTING.items() if schedule.name not in schedules)
    return dict.fromkeys(keys, f"--schedule is {schedule.name}")


def _added_to_images(given: RecipeOverrides, recipe: Recipe, data: DataFacts) -> Iterator[Note]:
    """Whoever writes a Dataset or a transform expects the model to get what that returns."""
    if not (recipe.has_images and (recipe.trains_on_dataset or recipe.augment.transform)):
        return
    image, augment = recipe.image, recipe.augment
    added: dict[str, str] = {}  # each with the flags that turn it off
    if "preset" not in given:
        changes = {
            "augment": _AUGMENT_NAMES.get(augment.mode),
            "flip": augment.flip and "horizontal flips",
            "jitter": augment.jitter and "colour jitter",
        }
        added |= {text: "--preset none" for key, text in changes.items() if text and key not in given}
    if image.centre < 1 and "centre" not in given:
        added["a centre crop for validation"] = "--centre 1"
    normalises = any(image.mean) or set(image.std) != {1}
    if normalises and not (data.is_normalised or given.keys() >= {"mean", "std"}):
        mean, std = (",".join(f"{x:.3g}" for x in values) for values in (image.mean, image.std))
        added[f"normalisation by mean {mean} and std {std}"] = "--mean 0 --std 1"
    if added:
        source = "Dataset" if recipe.trains_on_dataset else "transform"
        yield Note(
            f"The images of your {source} also get {listed(added)}. To turn that off: "
            f"{' '.join(dict.fromkeys(added.values()))}."
        )


def _added_to_training(given: RecipeOverrides, recipe: Recipe) -> Iterator[Note]:
    """Whoever brings the parts of a training loop compares the run with that loop."""
    code = recipe.user_code
    if not (code.keys() & {"loss", "optimizer", "scheduler", "step"} or is_python_object(recipe.model.name)):
        return
    keys = ["weight_decay", "clip"]
    if "loss" not in code and "label_smoothing" in TASKS[recipe.task].loss_settings:
        keys.append("label_smoothing")
    values = flatten(recipe)
    added = [f"{flag(key)} {values[key]:g}" for key in keys if values[key] and key not in given]
    if not code.keys() & {"optimizer", "scheduler"}:  # the replicas describe an optimizer's learning rates
        if recipe.schedule.warmup_steps and "warmup_steps" not in given:
            added.append(f"--warmup-steps {recipe.schedule.warmup_steps}")
        if "schedule" not in given:
            added.append(f"--schedule {recipe.schedule.name}")
    if added:
        yield Note(f"By default, the run also has {listed(added)}.")


def _about_head(given: RecipeOverrides, recipe: Recipe) -> Iterator[Note]:
    """The default model is usually fine-tuned where that pays."""
    is_chosen = given.keys() & {"model", "freeze", "fine_tune", "fine_tune_steps"}
    if is_chosen or recipe.fine_tuning.is_on or not recipe.model.freeze:
        return
    remedy = "--fine-tune also trains all layers afterwards"
    if recipe.user_code.keys() & {"optimizer", "scheduler"}:
        reason = "the optimizer or scheduler is your own. With a --model, all layers are"
    elif "steps" in given:
        reason = f"--steps fixes the length of the run. {remedy}"
    else:
        reason = f"no validation images could show whether more would pay. {remedy}"
    yield Note(f"Only the head is trained, because {reason}.")


def _about_metric(recipe: Recipe, data: DataFacts) -> Iterator[Note]:
    config = recipe.validation
    is_own = config.metric not in TASKS[recipe.task].builtin_metrics
    if is_own and config.metric_mode == "auto" and data.val_images:
        yield Note(
            f"The best model is the one with the highest {config.metric}. If lower is better, give "
            "--metric-mode min.",
            is_warning=bool(_SOUNDS_LIKE_AN_ERROR.search(config.metric)),
        )


def _about_model(recipe: Recipe, model: ModelFacts) -> Iterator[Note]:
    if "model" not in recipe.user_code:
        return
    if model.auxiliary_outputs and "loss" not in recipe.user_code:
        yield Note(
            f"The model returns {count(model.auxiliary_outputs, 'further output')} of the same shape. Each "
            "is trained as an auxiliary classifier, which a loss of your own would avoid."
        )
    if layers := list(model.layers_put_in_training_mode):
        yield Note(
            f"Training puts the whole model in training mode, also {first_few(layers)}, which you have set "
            "to eval mode. Layers stay in eval mode if --freeze names them."
        )
