"""The released JSON keys of every stored class, and the names of the logged events.

A key never changes, whatever its field is called. To store a new class or field, add it here; a new field
needs a default, so that older files still open, and is listed as `added`, so that they are written back as
they were. Anything that is left out is an error at import.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from abreast.config.outputs import OperatingPoint, Quantity
from abreast.config.plan import Decision, Plan, RankAssignment
from abreast.hardware.gpu_status import GpuStatus, ProcessUsage
from abreast.hardware.machine import Gpu, Machine
from abreast.runs.compute_profile import ComputeProfile, LayerTime
from abreast.runs.cpu_load import CpuLoad
from abreast.runs.events import Finished, Note, Problem, Saved, Scored, Started, Stepped, TimesReported
from abreast.runs.ledger import PhaseTimes
from abreast.runs.placement import Placement, Spot, Transfer
from abreast.runs.process_profile import (
    CallProfile,
    EditPoints,
    HostProfile,
    LoaderProfile,
    ModelProfile,
    ProcessProfile,
    ScriptFlag,
    SourceCall,
    SourceLine,
)
from abreast.runs.records import (
    ModelSize,
    PlanRecord,
    RunHeader,
    ScriptProfile,
    SliceCost,
    StartRecord,
    Timeline,
    Versioned,
)

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Record = TypeVar("Record", bound="DataclassInstance")

FIELDS: dict[type, dict[str, str]] = {}  # for each class, the field name by key, in the order of writing
# For each class, the fields that are newer than release 1 and their defaults, at which they are not written.
ADDED_FIELDS: dict[type, dict[str, object]] = {}

EVENT_NAMES: dict[type, str] = {
    Note: "note",
    Problem: "problem",
    Started: "started",
    StartRecord: "started",
    Stepped: "stepped",
    Scored: "scored",
    Saved: "saved",
    TimesReported: "accounted",
    Finished: "finished",
}


def define_keys(
    kind: type[Record],
    keys: Callable[[Record], Mapping[str, object]],
    omitted: Callable[[Record], Sequence[object]] = lambda _: (),
    added: Callable[[Record], Sequence[object]] = lambda _: (),
) -> None:
    """Adds a class to `FIELDS`. Each of its fields must have one key, or be `omitted`.

    Fields are given as attributes rather than as strings, so that a type checker and a rename both see them.
    """
    names = [field.name for field in dataclasses.fields(kind)]
    stand_in: Any = SimpleNamespace(**{name: name for name in names})
    try:
        fields = {key: str(name) for key, name in keys(stand_in).items()}
        listed = [*fields.values(), *omitted(stand_in)]
    except AttributeError as error:
        raise LookupError(f"{kind.__name__} has no field {error.name!r}, which its keys name.") from None
    if wrong := [name for name in names if listed.count(name) != 1]:
        raise LookupError(f"These fields of {kind.__name__} need exactly one key each: {', '.join(wrong)}.")
    FIELDS[kind] = fields
    ADDED_FIELDS[kind] = {
        field.name: field.default_factory() if callable(field.default_factory) else field.default
        for field in dataclasses.fields(kind)
        if field.name in added(stand_in)
    }


def fields_by_key(kind: type) -> dict[str, str]:
    if kind not in FIELDS:
        raise LookupError(f"{kind.__name__} has no JSON keys. Define them in abreast.runs.formats.")
    return FIELDS[kind]


# run.json

define_keys(Versioned, lambda file: {"format": file.format})
define_keys(
    RunHeader,
    lambda header: {
        "format": header.format,
        "abreast": header.abreast,
        "classes": header.classes,
        "train_images": header.train_images,
        "asked": header.settings_digest,
        "quantities": header.quantities,
    },
)
define_keys(
    Quantity,
    lambda quantity: {
        "name": quantity.name,
        "mean": quantity.mean,
        "spread": quantity.std,
        "turn": quantity.period,
        "least": quantity.range_start,
    },
)

# plan.json

# Flags that release 1 did not have. They are written only if they were given.
ADDED_SETTINGS = frozenset({"loader_workers", "gpu_decode", "int8"})


def _plan_keys(plan: Plan) -> dict[str, object]:
    return {
        "seats": plan.assignments,
        "threads": plan.threads,
        "loader_threads": plan.loader_threads,
        "precision": plan.precision,
        "layout": plan.layout,
        "exchange": plan.exchange,
        "spare_bytes": plan.spare_bytes,
        "exact": plan.exact,
        "kernels": plan.kernels,
        "winograd": plan.winograd,
        "int8": plan.int8,
        "compile": plan.compile,
        "compiled_blocks": plan.compiled_blocks,
        "graphs": plan.graphs,
        "searches_kernels": plan.cudnn_benchmark,
        "bf16_gradients": plan.bf16_gradients,
        "rebalance": plan.rebalance,
        "paces": plan.image_seconds,
        "cache": plan.cache,
        "feature_store_bytes": plan.feature_store_bytes,
        "resident": plan.resident,
        "gpu_decode": plan.gpu_decode,
        "loader_workers": plan.loader_workers,
        "scorer": plan.validation_device,
        "recomputed": plan.checkpointed_blocks,
        "units": plan.shard_units,
        "frugal": plan.low_memory,
        "memory_limit": plan.memory_limit,
        "memory_need": plan.memory_estimate,
        "renderers": plan.renderers,
        "renderer_is_alone": plan.renderer_cannot_be_copied,
    }


define_keys(
    Plan,
    _plan_keys,
    added=lambda plan: (
        plan.compiled_blocks,
        plan.loader_workers,
        plan.gpu_decode,
        plan.int8,
        plan.feature_store_bytes,
    ),
)
define_keys(
    PlanRecord,
    lambda record: {
        **_plan_keys(record),
        "pins": record.overrides,
        "decisions": record.decisions,
        "machine": record.machine,
        "devices": record.devices,
        "model": record.model,
        "slice_cost": record.slice_cost,
        "compute_profile": record.compute_profile,
        "cache_bytes": record.cache_bytes,
    },
    added=lambda record: (
        record.slice_cost,
        record.compute_profile,
        record.cache_bytes,
        record.gpu_decode,
        record.compiled_blocks,
        record.loader_workers,
        record.int8,
        record.feature_store_bytes,
    ),
)
define_keys(
    RankAssignment,
    lambda rank: {
        "device": rank.device,
        "cpus": rank.cpus,
        "machine": rank.machine,
        "gpu_uuid": rank.gpu_uuid,
    },
    added=lambda rank: (rank.gpu_uuid,),
)
define_keys(
    Decision,
    lambda decision: {
        "option": decision.option,
        "taken": decision.taken,
        "gain": decision.gain,
        "reason": decision.reason,
    },
)
define_keys(
    ModelSize,
    lambda model: {
        "trained_bytes": model.trainable_bytes,
        "live_norm": model.updates_norm_stats,
        "max_slice_size": model.max_slice_size,
        "compiled_shapes": model.compiled_shapes,
    },
    added=lambda model: (model.max_slice_size, model.compiled_shapes),
)
define_keys(
    SliceCost, lambda cost: {"fixed": cost.fixed, "per_image": cost.per_image, "contention": cost.contention}
)
define_keys(
    ComputeProfile,
    lambda profile: {
        "operations": profile.operations,
        "layers": profile.layers,
        "flops": profile.flops,
        "direct_flops": profile.direct_flops,
        "precision": profile.precision,
        "peaks": profile.peaks,
        "architecture": profile.architecture,
        "image_side": profile.image_side,
        "images": profile.images,
        "steps": profile.steps,
    },
)
define_keys(
    LayerTime,
    lambda layer: {
        "name": layer.name,
        "class": layer.module_class,
        "forward": layer.forward,
        "backward": layer.backward,
    },
)
define_keys(
    Machine,
    lambda machine: {
        "cores": machine.cores,
        "quota": machine.quota,
        "memory": machine.memory,
        "gpus": machine.gpus,
        "processor": machine.processor,
        "bf16": machine.bf16,
        "amx": machine.amx,
        "compiler": machine.compiler,
        "avx2": machine.avx2,
    },
    added=lambda machine: (machine.avx2,),
)
define_keys(
    Gpu,
    lambda gpu: {
        "index": gpu.index,
        "name": gpu.name,
        "memory": gpu.memory,
        "capability": gpu.capability,
        "card": gpu.status,
        "kind": gpu.kind,
        "local_cpus": gpu.local_cpus,
        "uuid": gpu.uuid,
    },
    added=lambda gpu: (gpu.local_cpus, gpu.uuid),
)
define_keys(
    GpuStatus,
    lambda gpu: {
        "index": gpu.index,
        "name": gpu.name,
        "uuid": gpu.uuid,
        "memory": gpu.memory,
        "memory_used": gpu.memory_used,
        "busy": gpu.utilization,
        "samples": gpu.samples,
        "lanes": gpu.lanes,
        "most_lanes": gpu.max_lanes,
        "generation": gpu.pcie_generation,
        "throttled": gpu.throttled,
        "users": gpu.processes,
        "paths": gpu.links,
        "peers": gpu.peer_access,
    },
)
define_keys(
    ProcessUsage,
    lambda process: {
        "pid": process.pid,
        "name": process.name,
        "memory": process.memory,
        "busy": process.utilization,
        "graphics": process.graphics,
    },
)

# timeline.json

define_keys(Timeline, lambda timeline: {"spans": timeline.spans})

# operating-point.json

define_keys(
    OperatingPoint,
    lambda point: {
        "temperature": point.temperature,
        "offsets": point.offsets,
        "thresholds": point.thresholds,
        "adjustments": point.adjustments,
    },
    added=lambda point: (point.adjustments,),
)

# events.jsonl

define_keys(
    Note,
    lambda event: {"text": event.text, "turns_off": event.turns_off, "is_warning": event.is_warning},
    added=lambda event: (event.turns_off, event.is_warning),
)
define_keys(Problem, lambda event: {"path": event.path, "reason": event.reason, "kind": event.kind})
define_keys(
    Started,
    lambda event: {
        "run": event.run,
        "source": event.source,
        "train_images": event.train_images,
        "val_images": event.val_images,
        "step": event.step,
        "planning_seconds": event.planning_seconds,
        "placement": event.placement,
    },
    # These are in other files, or follow from the data.
    omitted=lambda e: (e.recipe, e.plan, e.outputs, e.decisions, e.labels_text, e.splits_text),
)
define_keys(StartRecord, lambda event: {"step": event.step, "val_images": event.val_images})
define_keys(
    Stepped,
    lambda event: {
        "step": event.step,
        "images": event.images,
        "loss": event.loss,
        "lr": event.lr,
        "metrics": event.metrics,
    },
    added=lambda event: (event.metrics,),
)
define_keys(Scored, lambda event: {"step": event.step, "images": event.images, "metrics": event.metrics})
define_keys(Saved, lambda event: {"step": event.step, "to_score": event.to_score})
define_keys(
    TimesReported,
    lambda event: {
        "steps": event.steps,
        "shares": event.shares,
        "books": event.times,
        "images_per_second": event.images_per_second,
        "startup_parts": event.startup_parts,
        "load": event.load,
    },
    added=lambda event: (event.startup_parts, event.load),
)
define_keys(
    CpuLoad,
    lambda load: {
        "cpus": load.cpus,
        "own": load.own,
        "others": load.others,
        "stolen": load.stolen,
        "waiting": load.waiting,
        "reference_seconds": load.reference_seconds,
    },
    omitted=lambda load: (load.programs,),
)
define_keys(
    Finished,
    lambda event: {
        "run": event.run,
        "steps": event.steps,
        "images": event.images,
        "seconds": event.seconds,
        "images_per_second": event.images_per_second,
        "replicas": event.replicas,
        "loss": event.loss,
        "metrics": event.metrics,
        "ledger": event.ledger,
        "memory": event.memory,
        "placement": event.placement,
        "test_metrics": event.test_metrics,
        "backbone_images_per_second": event.backbone_images_per_second,
    },
    added=lambda event: (event.backbone_images_per_second,),
)
define_keys(
    PhaseTimes,
    lambda times: {
        "read": times.read,
        "decode": times.decode,
        "augment": times.augment,
        "idle": times.idle,
        "cpu": times.cpu,
        "reads": times.reads,
        "decodes": times.decodes,
        "frames": times.frames,
        "render": times.render,
        "render_cpu": times.render_cpu,
        "startup": times.startup,
        "input": times.input,
        "copy": times.copy,
        "slices": times.slices,
        "update": times.update,
        "exchange": times.exchange,
        "peers": times.peers,
        "eval": times.eval,
        "last_eval": times.last_eval,
        "checkpoint": times.checkpoint,
        "last_save": times.last_save,
        "other": times.other,
        "queued": times.cpu_wait,
        "images": times.images,
        "features": times.features,
    },
    added=lambda times: (times.features,),
)
define_keys(
    Placement,
    lambda placement: {
        "operations": placement.operations,
        "transfers": placement.transfers,
        "predicted_seconds": placement.predicted_seconds,
        "measured_seconds": placement.measured_seconds,
        "summary": placement.summary,
    },
)
define_keys(
    Spot,
    lambda op: {
        "name": op.name,
        "device": op.device,
        "seconds": op.seconds,
        "memory": op.memory,
        "note": op.note,
    },
)
define_keys(
    Transfer,
    lambda transfer: {
        "what": transfer.what,
        "source": transfer.source,
        "destination": transfer.destination,
        "size": transfer.size,
        "seconds": transfer.seconds,
    },
)

# script.json

define_keys(
    ScriptProfile,
    lambda script: {
        "format": script.format,
        "abreast": script.abreast,
        "command": script.command,
        "machine": script.machine,
        "processes": script.processes,
        "strangers": script.other_processes,
        "measured": script.measured_gains,
        "load": script.load,
    },
    added=lambda script: (script.load,),
)
define_keys(
    ProcessProfile,
    lambda process: {
        "began": process.began,
        "steps": process.steps,
        "rank": process.rank,
        "world": process.world_size,
        "device": process.device,
        "visible_gpus": process.visible_gpus,
        "capability": process.capability,
        "books": process.times,
        "history": process.history,
        "meetings": process.collective_seconds,
        "spans": process.spans,
        "host": process.host,
        "loader": process.loader,
        "scoring_loader": process.val_loader,
        "models": process.models,
        "calls": process.calls,
        "busiest": process.hot_lines,
        "exchanges": process.all_reduces,
        "saw_the_end": process.script_ended,
        "trouble": process.error,
        "history_steps": process.history_steps,
        "edit_points": process.edit_points,
        "compute_profile": process.compute_profile,
        "startup_parts": process.startup_parts,
        "startup_site": process.startup_site,
    },
    added=lambda process: (
        process.history_steps,
        process.edit_points,
        process.compute_profile,
        process.startup_parts,
        process.startup_site,
    ),
)
define_keys(
    EditPoints,
    lambda points: {
        "library": points.library,
        "entry": points.entry,
        "flags": points.flags,
        "calls": points.calls,
    },
)
define_keys(
    ScriptFlag,
    lambda flag: {
        "name": flag.name,
        "variable": flag.variable,
        "is_switch": flag.is_switch,
        "is_given": flag.is_given,
    },
)
define_keys(
    SourceCall,
    lambda call: {
        "site": call.site,
        "last_line": call.last_line,
        "callee": call.callee,
        "arguments": call.arguments,
    },
)
define_keys(SourceLine, lambda site: {"file": site.file, "line": site.line})
define_keys(
    CallProfile,
    lambda call: {
        "kind": call.kind,
        "name": call.name,
        "site": call.site,
        "steps": call.steps,
        "times": call.count,
        "seconds": call.seconds,
    },
)
define_keys(
    LoaderProfile,
    lambda loader: {
        "site": loader.site,
        "loop": loader.loop,
        "workers": loader.workers,
        "is_persistent": loader.is_persistent,
        "is_pinned": loader.is_pinned,
        "is_remade": loader.is_recreated,
        "sampling": loader.sampling,
        "fingerprint": loader.fingerprint,
        "epochs": loader.epochs,
        "is_told_epoch": loader.calls_set_epoch,
        "seconds": loader.seconds,
        "cpu": loader.cpu,
        "restarts": loader.restarts,
        "restarting": loader.restart_seconds,
        "batches": loader.batches,
        "batch_bytes": loader.batch_bytes,
        "epoch_batches": loader.epoch_batches,
    },
    added=lambda loader: (loader.batches, loader.batch_bytes, loader.epoch_batches),
)
define_keys(
    ModelProfile,
    lambda model: {
        "name": model.name,
        "site": model.site,
        "precision": model.precision,
        "convolutions": model.convolutions,
        "is_channels_last": model.is_channels_last,
        "trained_bytes": model.trainable_bytes,
        "gpus": model.gpus,
        "data_parallel": model.data_parallel,
        "moving_norms": model.updating_norms,
        "frozen_parts": model.frozen_parts,
    },
)
define_keys(
    HostProfile,
    lambda host: {
        "threads": host.threads,
        "threads_site": host.threads_site,
        "cpu": host.cpu,
        "system": host.system,
        "faults": host.faults,
        "returns_memory": host.returns_memory,
        "worker_cpu": host.worker_cpu,
    },
    added=lambda host: (host.worker_cpu,),
)
