"""Words a change to a script as an edit that its author can make.

That is the script's own flag if it has one, else the argument of the trainer that runs its loop, and else a
change to its own code. It is never a line inside a library.
"""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Literal, NamedTuple

from abreast.config.wording import listed
from abreast.runs.process_profile import EditPoints, ScriptFlag, SourceCall, SourceLine

Change = Literal[
    # Arguments of a DataLoader.
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    # The value is True, or else what the comment says.
    "threads",  # their number
    "bf16",
    "fp16",
    "fp32",
    "channels_last",
    "compile",
    "cudnn_benchmark",
    "fused_optimizer",
    "non_blocking",
    "cache_images",
    "use_gpu",
    "gpus",  # their number
    "distributed_sampler",
    "no_sync",
    "accumulate",
    "save_less",
    "validate_less",
    "freeze_norms",  # the modules that contain them, in words
    "freeze_backbone",
    "cuda_graphs",
    "image_size",  # the side, in pixels
    "timm_model",  # its name
]
_LOADER_ARGUMENTS = ("num_workers", "persistent_workers", "pin_memory", "prefetch_factor")
# A trainer has a say in these only if it makes the call itself.
_MADE_AT_THE_SITE = (*_LOADER_ARGUMENTS, "threads", "save_less")


class Edit(NamedTuple):
    """What to do, in whole sentences, and the user's line at which to do it, if there is one."""

    text: str
    site: SourceLine | None


# The variables of flags that make a change, and whether the flag is a switch.
_FLAGS: dict[Change, tuple[str, bool]] = {
    "num_workers": (r"(data_?|(data_?)?loader_|train_)?(num_?|n_?)?workers", False),
    "persistent_workers": (r"persistent(_workers)?", True),
    "pin_memory": (r"pin_mem(ory)?", True),
    "prefetch_factor": (r"prefetch_factor", False),
    "threads": (r"(num_|n_|cpu_|torch_)?threads", False),
    "bf16": (r"(use_)?(bf16|bfloat16)", True),
    "fp16": (r"(use_)?(fp16|float16)", True),
    "channels_last": (r"(use_)?channels_last", True),
    "compile": (r"(use_|torch_?)?compile", True),
    "cudnn_benchmark": (r"cudnn_benchmark", True),
    "fused_optimizer": (r"fused(_optim(izer)?)?", True),
    "use_gpu": (r"(use_)?(cuda|gpu)", True),
    "freeze_backbone": (r"freeze(_backbone)?|linear_probe", True),
    "image_size": (r"(train_)?(img|image|crop)_?size|imgsz|resolution", False),
    "timm_model": (r"model(_name)?|arch", False),
    "save_less": (r"(save|checkpoint(ing)?|ckpt)_(every|freq|interval|period|steps)\w*", False),
    "validate_less": (r"(eval|val|valid|validation|test)_(every|freq|interval|period|steps)\w*", False),
}
_AMP_FLAG = r"(use_)?amp|mixed_precision"

# For a loop that the user has written. {site} is the finding's line.
_AUTOCAST = 'Call the model{at} inside `torch.autocast("{device}", dtype=torch.%s)`'
_PLAIN: dict[Change, str] = {
    "threads": "At {site_or_start}, call torch.set_num_threads({value}).",
    "bf16": _AUTOCAST % "bfloat16" + ".",
    "fp16": _AUTOCAST % "float16" + ", with a GradScaler.",
    "fp32": "Use float32, without autocast.",
    "channels_last": "Where the model is built, add `.to(memory_format=torch.channels_last)`.",
    "compile": "Where the model is built, call its `.compile()`.",
    "cudnn_benchmark": "At the start of the script, set `torch.backends.cudnn.benchmark = True`.",
    "fused_optimizer": "Where the optimizer is created{at}, pass fused=True.",
    "non_blocking": "Copy each batch with .to(device, non_blocking=True).",
    "cache_images": "Store the images smaller, or already decoded.",
    "use_gpu": 'Move the model and each batch to the GPU, with .to("cuda").',
    "gpus": (
        "Wrap the model{at} in DistributedDataParallel, give the DataLoader a DistributedSampler, and launch "
        "the script with `torchrun --nproc-per-node {value}`."
    ),
    "distributed_sampler": (
        "For the DataLoader{at}, pass sampler=DistributedSampler(dataset) instead of shuffle, and call its "
        "set_epoch(epoch) before each epoch."
    ),
    "no_sync": (
        "Run the forward and backward pass inside `with model.no_sync():` for all but the last micro-batch "
        "of a step."
    ),
    "accumulate": "Double the batch size of each rank, or accumulate two batches with no_sync().",
    "save_less": "Save on a timer instead, every few minutes.",
    "validate_less": "Validate a quarter as often, or on fewer images.",
    "freeze_norms": "After each .train(), call .eval() on {value}.",
    "freeze_backbone": "Where the model is built, call `.requires_grad_(False)` on all but its head.",
    "cuda_graphs": 'Where the model is built, call its `.compile(mode="reduce-overhead")`, for CUDA graphs.',
    "image_size": "Have the transforms make images of {value} pixels.",
    "timm_model": 'Build the model with `timm.create_model("{value}")`.',
}


@dataclasses.dataclass(frozen=True)
class _Trainer:
    """How a library that takes the optimizer's steps is configured.

    Each of the `changes` is one or more `keyword=value` for its `constructor`, or a sentence, or empty if the
    library does that anyway. In a sentence, {where} is the constructor's call and {entry} the line that
    trains.
    """

    name: str
    constructor: str
    changes: Mapping[Change, str]
    parser: str = ""  # a class with which a script takes the constructor's arguments from its command line
    flag: str = ""  # how such an argument is written there
    runs_the_loop: bool = True
    # These replace `changes` without a CUDA GPU. A script's flag cannot stand in for a sentence here.
    without_cuda: Mapping[Change, str] = dataclasses.field(default_factory=dict)


_NO_SETTING = "{name} has no setting for this."
_BEST_MODEL = (
    "With load_best_model_at_end, both strategies must be the same, and save_steps a multiple of eval_steps."
)
_IN_LIGHTNING_MODULE = "In the LightningModule's __init__, call `%s` on the module that training_step calls."


def _callback(event: str, action: str) -> str:
    return f'Before {{entry}}, call `model.add_callback("{event}", lambda trainer: {action})`.'


_TRAINERS = {
    "transformers": _Trainer(
        "The transformers Trainer",
        "TrainingArguments",
        {
            "num_workers": "dataloader_num_workers={value}",
            "persistent_workers": "dataloader_persistent_workers=True",
            "pin_memory": "dataloader_pin_memory=True",
            "prefetch_factor": "dataloader_prefetch_factor={value}",
            "threads": "Run the script with `OMP_NUM_THREADS={value}`.",
            "bf16": "bf16=True",
            "fp16": "fp16=True, bf16=False",  # it refuses to have both
            "fp32": "In {where}, turn bf16 and fp16 off.",
            "channels_last": (
                _PLAIN["channels_last"] + " If it is not a PreTrainedModel, do that to the images in its "
                "forward instead, or the Trainer cannot save it."
            ),
            "compile": "torch_compile=True",
            "cuda_graphs": 'torch_compile_mode="reduce-overhead"',
            "fused_optimizer": 'optim="adamw_torch_fused"',
            "non_blocking": 'In {where}, set "non_blocking" in accelerator_config.',
            "use_gpu": "use_cpu=False",
            "gpus": "Launch the script with `torchrun --nproc-per-node {value}`.",
            "accumulate": "In {where}, double gradient_accumulation_steps.",
            "save_less": 'In {where}, set save_strategy to "steps", and raise save_steps. ' + _BEST_MODEL,
            "validate_less": (
                'In {where}, set eval_strategy to "steps", with eval_steps to validate a quarter as often. '
                + _BEST_MODEL
            ),
            "freeze_norms": "In a subclass of Trainer, begin compute_loss by calling .eval() on {value}.",
        },
        parser="HfArgumentParser",
        flag="--{keyword} {value}",
        without_cuda={"bf16": "bf16=True, use_cpu=True"},  # it refuses bf16 alone
    ),
    "lightning": _Trainer(
        "Lightning",
        "Trainer",
        {
            "threads": "Run the script with `OMP_NUM_THREADS={value}`.",
            "bf16": 'precision="bf16-mixed"',
            "fp16": 'precision="16-mixed"',
            "fp32": 'precision="32-true"',
            # Lightning never calls the LightningModule itself, and LightningCLI has no line that builds it.
            "compile": _IN_LIGHTNING_MODULE % ".compile()",
            "cuda_graphs": _IN_LIGHTNING_MODULE % '.compile(mode="reduce-overhead")',
            "cudnn_benchmark": "benchmark=True",
            "fused_optimizer": "In configure_optimizers, pass fused=True to the optimizer.",
            "non_blocking": "",
            "use_gpu": 'accelerator="gpu"',
            "gpus": "devices={value}",
            "distributed_sampler": "use_distributed_sampler=True",
            "no_sync": "In {where}, set accumulate_grad_batches, instead of accumulating by hand.",
            "accumulate": "In {where}, double accumulate_grad_batches.",
            "save_less": (
                "In {where}, give callbacks a `ModelCheckpoint(train_time_interval=timedelta(minutes=5))`, "
                "in place of any other."
            ),
            "validate_less": (
                "In {where}, raise check_val_every_n_epoch or val_check_interval to validate a quarter as "
                "often."
            ),
            "freeze_norms": "In the LightningModule's on_train_epoch_start, call .eval() on {value}.",
        },
        parser="LightningCLI",
        flag="--trainer.{keyword} {value}",
    ),
    "ultralytics": _Trainer(
        "Ultralytics",
        "train",
        {
            "num_workers": "workers={value}",
            "persistent_workers": "",
            "pin_memory": _NO_SETTING,
            "prefetch_factor": _NO_SETTING,
            "fused_optimizer": _NO_SETTING,
            "threads": _callback("on_train_start", "torch.set_num_threads({value})"),
            "bf16": "amp=True",  # which is fp16, but older releases have no bf16
            "fp16": "amp=True",
            "fp32": "amp=False",
            # It trains a new copy of the model, so what a script does to its own has no effect.
            "channels_last": _callback(
                "on_train_start", "trainer.model.to(memory_format=torch.channels_last)"
            ),
            "compile": "compile=True",
            "cuda_graphs": 'compile="reduce-overhead"',
            "freeze_backbone": "In {where}, set freeze= to the index of the model's last layer, its head.",
            "image_size": "imgsz={value}",
            "non_blocking": "",
            "cache_images": 'cache="ram"',
            "use_gpu": "device=0",
            "gpus": "In {where}, list all {value} GPUs in device=.",
            "no_sync": "In {where}, raise batch= towards nbs=, so that fewer batches are accumulated.",
            "accumulate": "In {where}, double batch= and nbs=.",
            "save_less": "save=False",
            "validate_less": "val=False",
        },
        flag="{keyword}={value}",
        without_cuda={
            "num_workers": "Ultralytics ignores workers= without a CUDA GPU. "
            + _callback("on_pretrain_routine_start", 'setattr(trainer.args, "workers", {value})'),
            "bf16": _NO_SETTING,  # it ignores amp=True, and refuses amp="bf16"
        },
    ),
    "accelerate": _Trainer(
        "Accelerate",
        "Accelerator",
        {
            "bf16": 'mixed_precision="bf16"',
            "fp16": 'mixed_precision="fp16"',
            "fp32": 'mixed_precision="no"',
            "compile": 'dynamo_backend="inductor"',
            "non_blocking": "dataloader_config=DataLoaderConfiguration(non_blocking=True)",
            "use_gpu": "cpu=False",
            "gpus": "Launch the script with `accelerate launch --multi_gpu --num_processes {value}`.",
            "distributed_sampler": "Pass the DataLoader{at} through accelerator.prepare.",
            "no_sync": (
                "Run the forward and backward pass inside `with accelerator.accumulate(model):`, which "
                "calls no_sync() for all but the last micro-batch of a step. Set the Accelerator's "
                "gradient_accumulation_steps to their number."
            ),
            "accumulate": (
                "In {where}, double gradient_accumulation_steps. The loop's body must be inside "
                "`with accelerator.accumulate(model):`."
            ),
        },
        runs_the_loop=False,
    ),
    "fabric": _Trainer(
        "Fabric",
        "Fabric",
        {
            "bf16": 'precision="bf16-mixed"',
            "fp16": 'precision="16-mixed"',
            "fp32": 'precision="32-true"',
            "non_blocking": "",
            "use_gpu": 'accelerator="gpu"',
            "gpus": "In {where}, set devices={value}. The script must then call fabric.launch().",
            "accumulate": (
                "Double the batch size of each rank, or accumulate two batches with fabric.no_backward_sync."
            ),
            "distributed_sampler": "Pass the DataLoader{at} through fabric.setup_dataloaders.",
            "no_sync": (
                "Run the forward and backward pass inside `with fabric.no_backward_sync(model):` for all but "
                "the last micro-batch of a step."
            ),
        },
        runs_the_loop=False,
    ),
}
# These need no access to the loop, so they can be made in any script.
_MADE_BEFORE_TRAINING = (
    "channels_last",
    "cudnn_benchmark",
    "cache_images",
    "threads",
    "freeze_backbone",
    "cuda_graphs",
    "image_size",
    "timm_model",
)


class _Part(NamedTuple):
    """One change. Those with the same `sentence` share it, and their items fill its {}."""

    sentence: str
    item: str = ""
    site: SourceLine | None = None


_WITH_FLAGS = "Run the script with `{}`."


@dataclasses.dataclass(frozen=True)
class Editor:
    """Words changes for one script."""

    points: EditPoints
    on_gpus: bool = False

    def edit(self, changes: Mapping[Change, object], site: SourceLine | None = None) -> Edit:
        """Returns the edit that makes all the `changes`. Its text is empty if none needs to be made.

        `site` is the line at which the profiler has seen what is to change, such as the DataLoader.
        """
        parts = [part for change, value in changes.items() for part in self._parts(change, value, site)]
        items: dict[str, list[str]] = {}
        for part in parts:
            items.setdefault(part.sentence, []).append(part.item)
        sentences = (
            sentence.replace("{}", (" " if sentence == _WITH_FLAGS else ", ").join(each), 1)
            for sentence, each in items.items()
        )
        where = next((part.site for part in parts if part.site), self.own_line(site))
        return Edit(" ".join(filter(None, sentences)), where)

    def can_make(self, change: Change) -> bool:
        """False if the script's trainer is known to leave no way to make this change."""
        return self._template(change) != _NO_SETTING

    def own_line(self, site: SourceLine | None) -> SourceLine | None:
        """Returns `site`, unless it is inside a library, as it is if no code of the user's was running."""
        if site is None or not site.line:
            return None
        folders = set(PurePath(site.file).parts[:-1])
        is_installed = folders & {"site-packages", "dist-packages"}
        return None if is_installed or (self.points.library in folders and not self.points.entry) else site

    def library_at(self, site: SourceLine | None) -> str:
        """Returns the library's name if `site` only leads into its training loop, and else nothing."""
        trainer = self._trainer
        if not (trainer and trainer.runs_the_loop):
            return ""
        return trainer.name if not self.own_line(site) or site == self.points.entry else ""

    @property
    def _trainer(self) -> _Trainer | None:
        library = self.points.library
        return _TRAINERS.get(library, _Trainer(library, "", {})) if library else None

    def _template(self, change: Change) -> str | None:
        if not (trainer := self._trainer):
            return None
        return {**trainer.changes, **({} if self.on_gpus else trainer.without_cuda)}.get(change)

    def _parts(self, change: Change, value: object, site: SourceLine | None) -> list[_Part]:
        trainer, is_in_library, template = self._trainer, bool(self.library_at(site)), self._template(change)
        if change in _LOADER_ARGUMENTS:
            call = self._loader_call(site)
            if self.own_line(site) and (call or not (is_in_library or template is not None)):
                return [self._loader_argument(change, value, site, call)]
        elif change in _MADE_AT_THE_SITE and not is_in_library:
            template = None
        if trainer and template and re.match(r"\w+=", template):
            return self._trainer_arguments(trainer, change, value, template.format(value=value).split(", "))
        flag_can_work = template not in ("", _NO_SETTING, *(trainer.without_cuda.values() if trainer else ()))
        if flag_can_work and (flag := self._flag(change, value)):
            return [flag]
        if trainer and template is not None:
            return [self._trainer_sentence(trainer, template, value, site)]
        if trainer and is_in_library and not (self.points.entry and change in _MADE_BEFORE_TRAINING):
            return [self._unknown_setting(trainer, change, value)]
        site = None if is_in_library else self.own_line(site)
        if change in _LOADER_ARGUMENTS:
            return [_Part("Where the DataLoader is created, pass {}.", f"{change}={value}")]
        sentence = _PLAIN[change].format(
            value=value,
            at=f" at {site}" if site else "",
            site_or_start=site or "the start of the script",
            device="cuda" if self.on_gpus else "cpu",
        )
        return [_Part(sentence, site=site)]

    def _loader_call(self, site: SourceLine | None) -> SourceCall | None:
        """Returns the call on that line that takes a DataLoader's arguments, and is not the trainer's."""
        for call in self.points.calls:
            if site and call.site.file == site.file and call.site.line <= site.line <= call.last_line:
                takes_workers = any(re.fullmatch(_FLAGS["num_workers"][0], key) for key in call.arguments)
                if call.callee.endswith("Loader") or (takes_workers and not self.library_at(site)):
                    return call
        return None

    def _loader_argument(
        self, change: Change, value: object, site: SourceLine | None, call: SourceCall | None
    ) -> _Part:
        names = (key for key in (call.arguments if call else ()) if re.fullmatch(_FLAGS[change][0], key))
        keyword = next(names, change)
        flag = self._flag(change, value, call, keyword)
        return flag or _Part(f"At {site}, pass {{}}.", f"{keyword}={value}", site)

    def _trainer_arguments(
        self, trainer: _Trainer, change: Change, value: object, arguments: list[str]
    ) -> list[_Part]:
        """A script's flag can stand in for the first argument. The others only allow its change."""
        call = self._constructor_call(trainer)
        first, *others = (self._trainer_argument(trainer, call, argument) for argument in arguments)
        return [self._flag(change, value, call, arguments[0].partition("=")[0]) or first, *others]

    def _trainer_argument(self, trainer: _Trainer, call: SourceCall | None, argument: str) -> _Part:
        keyword, _, text = argument.partition("=")
        if call:
            return _Part(f"At {call.site}, pass {{}} to {call.callee}().", argument, call.site)
        if self._takes_command_line(trainer):
            return _Part(_WITH_FLAGS, trainer.flag.format(keyword=keyword, value=text.strip('"')))
        return _Part(f"Pass {{}} to {trainer.constructor}().", argument)

    def _trainer_sentence(
        self, trainer: _Trainer, template: str, value: object, site: SourceLine | None
    ) -> _Part:
        entry, call = self.points.entry, self._constructor_call(trainer)
        if "{entry}" in template and not entry:
            template = f"This needs a script of your own that calls {trainer.name}. {template}"
        if call:
            where = f"{call.callee}() at {call.site}"
        else:
            where = "the command line" if self._takes_command_line(trainer) else f"{trainer.constructor}()"
        site = self.own_line(site)
        sentence = template.format(
            name=trainer.name,
            value=value,
            where=where,
            entry=entry or "training",
            at=f" at {site}" if site else "",
        )
        if call and "{where}" in template:
            return _Part(sentence, site=call.site)
        return _Part(sentence, site=entry if "{entry}" in template else None)

    def _unknown_setting(self, trainer: _Trainer, change: Change, value: object) -> _Part:
        entry = self.points.entry
        lead = f"{trainer.name} runs the loop{f' from {entry}' if entry else ''}"
        if change in _LOADER_ARGUMENTS:
            return _Part(f"{lead}, so look in its settings for the DataLoader's {{}}.", f"{change}={value}")
        plain = _PLAIN[change].format(
            value=value, at="", site_or_start="the start", device="cuda" if self.on_gpus else "cpu"
        )
        return _Part(f"{lead}, so look in its settings for the equivalent of this: {plain}")

    def _constructor_call(self, trainer: _Trainer) -> SourceCall | None:
        """Of several calls, returns the last one before the line that trains."""
        entry = self.points.entry
        if not trainer.constructor:
            return None
        calls = [call for call in self.points.calls if call.callee.endswith(trainer.constructor)]
        before = [c for c in calls if entry and c.site.file == entry.file and c.site.line <= entry.line]
        return max(before, key=lambda call: call.site.line) if before else next(iter(calls), None)

    def _takes_command_line(self, trainer: _Trainer) -> bool:
        has_parser = any(call.callee == trainer.parser for call in self.points.calls)
        return bool(trainer.flag) and (has_parser or not self.points.entry)

    def _flag(
        self, change: Change, value: object, call: SourceCall | None = None, keyword: str = ""
    ) -> _Part | None:
        """Returns the change as one of the script's flags. With a `call`, only if a flag can reach it."""
        variable = call.arguments.get(keyword, "?" if "**" in call.arguments else "") if call else "?"
        if not variable:
            return None
        if change in ("bf16", "fp16", "fp32"):
            return self._precision_flag(change)
        pattern, is_switch = _FLAGS.get(change, ("", False))
        flags = (*self._flags_for(re.escape(variable)), *self._flags_for(pattern)) if pattern else ()
        flag = next((each for each in flags if each.is_switch == is_switch), None)
        if not flag or (is_switch and flag.is_given):
            return None
        if change == "save_less":
            return _Part(f"Raise `{flag.name}`, so that it saves every few minutes.")
        if change == "validate_less":
            return _Part(f"Raise `{flag.name}`, so that it validates a quarter as often.")
        return _Part(_WITH_FLAGS, flag.name if is_switch else f"{flag.name} {value}")

    def _precision_flag(self, precision: Change) -> _Part | None:
        every = self._flags_for("|".join((_FLAGS["bf16"][0], _FLAGS["fp16"][0], _AMP_FLAG)))
        given = [flag.name for flag in every if flag.is_given and flag.is_switch]
        if choice := next((f for f in self._flags_for("mixed_precision") if not f.is_switch), None):
            return _Part(_WITH_FLAGS, f"{choice.name} {'no' if precision == 'fp32' else precision}")
        if precision == "fp32":
            return _Part(f"Run the script without {listed(f'`{n}`' for n in given)}.") if given else None
        flags = self._flags_for(_FLAGS[precision][0]) + (self._flags_for(_AMP_FLAG) if self.on_gpus else [])
        flag = next((each for each in flags if each.is_switch), None)
        return _Part(_WITH_FLAGS, flag.name) if flag and not given else None

    def _flags_for(self, variable: str) -> list[ScriptFlag]:
        return [flag for flag in self.points.flags if re.fullmatch(variable, flag.variable)]
