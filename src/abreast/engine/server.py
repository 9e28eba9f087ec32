"""Handles the launcher's requests in a replica, and names the likely cause when one fails."""

import contextlib
import dataclasses
import gc
import os
import re
import traceback
from typing import Any

import torch

from abreast.config.errors import ReplicaError
from abreast.config.recipe import Recipe
from abreast.config.wording import format_bytes
from abreast.data.contact_sheet import contact_sheet
from abreast.data.loader import Loader, make_loader
from abreast.data.outage import OutageRetrier
from abreast.data.user_code import describe_error, user_frames
from abreast.distributed.group import ProcessGroup
from abreast.distributed.links import NCCL_REPORT
from abreast.distributed.store import StoreConnections
from abreast.engine import messages
from abreast.engine.backend import apple_gpus, cuda_gpus
from abreast.engine.context import BACKENDS, ReplicaContext, configure_process
from abreast.engine.evaluation import Evaluator, InferenceRunner
from abreast.engine.export import export
from abreast.engine.label_check import LabelChecker
from abreast.engine.loop import Trainer
from abreast.engine.prepared_model import PreparedModel, prepare_model
from abreast.engine.trial_runner import TrialRunner
from abreast.engine.worker_loader import WorkerLoader
from abreast.hardware.limits import describe_system_error
from abreast.hardware.machine import Gpu
from abreast.hardware.peak import measure_peaks
from abreast.hardware.process import long_lived_objects
from abreast.models.weights import TensorStream, load_weights, save_model
from abreast.runs.events import EventSink
from abreast.runs.logs import TensorBoardLog
from abreast.tasks.calibration import calibrate
from abreast.tasks.table import model_adapter


@dataclasses.dataclass(frozen=True)
class _Prepared:
    """What a `Prepare` request leaves for the requests after it."""

    workload: messages.Workload
    context: ReplicaContext
    model: PreparedModel
    loader: Loader
    idle_memory: int  # bytes in use before the model was built


class ReplicaServer:
    """Holds a replica's state between requests: its process group, its model and its trials."""

    def __init__(self, local_rank: int, emit: EventSink) -> None:
        self._local_rank = local_rank
        self._emit = emit
        self._stores = StoreConnections()
        self._group: ProcessGroup | None = None
        self._prepared: _Prepared | None = None
        self._trials: TrialRunner | None = None
        # For error messages, which also cover a failure to join a group or to prepare.
        self._rank = local_rank
        self._gpu_uuid = ""
        self._recipe: Recipe | None = None

    def handle(self, request: messages.Request[Any]) -> Any:
        """Returns the reply, of the type that the request's class declares."""
        match request:
            case messages.Ping():
                return None
            case messages.FindGpus():
                return cuda_gpus() or apple_gpus()
            case messages.MeasureCore():
                return measure_peaks(torch.device("cpu"), ["float32"])["float32"]
            case messages.DescribeModel(spec, settings, dataset):
                with long_lived_objects():  # this imports the model's library
                    facts = model_adapter(spec.task, spec.name).inspect(spec, settings, dataset)
                    gc.collect()  # the model itself must not stay
                return facts
            case messages.DrawContactSheet(recipe, dataset):
                return contact_sheet(Loader(dataset, recipe, None, lambda _: None), recipe)
            case messages.Export():
                return export(request)
            case messages.OpenStore(port):
                return self._stores.host_on_loopback(port)
            case messages.Rendezvous(node, introduction):
                return self._stores.rendezvous(node, introduction)
            case messages.JoinGroup():
                return self._join_group(request)
            case messages.TestLinks() if self._group:
                return self._group.size == 1 or self._group.self_test()
            case messages.Prepare(workload) if self._group:
                return self._prepare(workload, self._group)
            case messages.Trial() if self._trials and self._group:
                return self._trials.handle(request, self._group)
        assert self._prepared, f"{request} came before the requests that it depends on"
        return self._handle_with_model(request, self._prepared)

    def explain(self, error: Exception) -> ReplicaError:
        gpu = None
        with contextlib.suppress(RuntimeError):  # CUDA itself may be what is broken
            if self._gpu_uuid:
                gpu = next((each for each in cuda_gpus() if each.uuid == self._gpu_uuid), None)
        return explain_error(error, self._rank, self._recipe, gpu)

    def _handle_with_model(self, request: messages.Request[Any], prepared: _Prepared) -> Any:
        context, model, loader = prepared.context, prepared.model, prepared.loader
        recipe = prepared.workload.recipe
        match request:
            case messages.BeginTrials(images):
                self._trials = TrialRunner(context, recipe, model, loader, images)
                return None
            case messages.Train():
                with self._training_loader(prepared) as loader:
                    result = Trainer(context, prepared.workload, model, loader, request).train()
                memory = max(0, context.backend.peak_memory() - prepared.idle_memory)
                return dataclasses.replace(result, peak_memory=memory)
            case messages.Evaluate(step, weights, tensorboard_run):
                if weights:
                    load_weights(model.trained, weights)
                evaluation = Evaluator(context, recipe, model, loader).evaluate(step)
                if evaluation and tensorboard_run and context.group.is_rank0:
                    with contextlib.closing(TensorBoardLog(tensorboard_run)) as tensorboard:
                        tensorboard(evaluation)
                return evaluation
            case messages.Calibrate(goals):
                logits, targets = Evaluator(context, recipe, model, loader).outputs_and_targets()
                if not context.group.is_rank0:
                    return None
                return calibrate(recipe, loader.dataset, logits, targets, goals)
            case messages.CheckLabels(rows, seconds):
                check = LabelChecker(context, recipe, model, loader).check(rows, seconds)
                return check if context.group.is_rank0 else None
            case messages.CollectPredictions():
                return InferenceRunner(context, recipe, model, loader).review_tables()
            case messages.Predict(dataset, all_scores):
                loader = Loader(dataset, recipe, None, self._emit, self._beat)
                return InferenceRunner(context, recipe, model, loader).predict(all_scores)
            case messages.SaveWeights(run):
                return save_model(TensorStream(model.module.state_dict()), run)
        raise AssertionError(f"{request} came before the requests that it depends on")

    def _training_loader(self, prepared: _Prepared) -> contextlib.AbstractContextManager[Loader]:
        """Loader workers last only as long as the training, so trials and inference never start any."""
        workload, loader = prepared.workload, prepared.loader
        if not (workers := workload.plan.loader_workers):
            return contextlib.nullcontext(loader)
        prepared.context.group.heartbeat.enter_phase("startup")
        arguments = workload.dataset, workload.recipe, workload.cache, self._emit, self._beat, loader.retrier
        return contextlib.closing(WorkerLoader(*arguments, workers))

    def _join_group(self, request: messages.JoinGroup) -> None:
        plan, address = request.plan, request.address
        if self._group:
            self._group.close()
            self._group = None
        ranks = plan.ranks_on(request.machine)
        if self._local_rank >= len(ranks):  # the plan has no rank for this replica
            return
        self._rank = ranks[self._local_rank]
        self._gpu_uuid = plan.assignments[self._rank].gpu_uuid
        device = configure_process(plan, self._rank)
        heartbeat = request.heartbeats.heartbeat(self._local_rank)
        store = self._stores.connect(address)
        self._group = ProcessGroup(self._rank, plan, device, request.backend, address, store, heartbeat)

    def _prepare(self, workload: messages.Workload, group: ProcessGroup) -> None:
        group.heartbeat.enter_phase("startup")
        backbone = self._prepared.model.backbone if self._prepared else None
        self._prepared = self._trials = None
        gc.collect()  # or the earlier model would take memory beside the new one
        idle_memory = BACKENDS[workload.plan.device_kind].reset_peak_memory()
        self._recipe = workload.recipe
        context = ReplicaContext.create(workload.plan, workload.recipe, group, self._emit)
        retrier = OutageRetrier(
            workload.dataset, self._emit, self._beat_on_all_machines, lambda: group.heartbeat.stop_requested
        )
        loader = make_loader(
            workload.dataset, workload.recipe, workload.cache, self._emit, self._beat, retrier
        )
        model = prepare_model(context, workload, loader, backbone)
        self._prepared = _Prepared(workload, context, model, loader, idle_memory)

    def _beat(self) -> None:
        """Beats the current group's heartbeat. During trials, a loader outlives its first group."""
        if self._group:
            self._group.heartbeat.beat()

    def _beat_on_all_machines(self) -> None:
        if self._group:
            self._group.beat_on_all_machines()


# cuDNN and cuBLAS allocate outside torch's allocator, and each words a failure in its own way.
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate|CU(DNN|BLAS)_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)"
    r"|CUDNN_STATUS_INTERNAL_ERROR|unable to find (a valid cuDNN algorithm|an engine)",
    re.IGNORECASE,
)
# A kernel's own fault, which any GPU would repeat. CUDA reports it from a later call, which may be NCCL's.
_KERNEL_BUG = re.compile(r"device-side assert|illegal memory access|illegal instruction|misaligned address")
_CONNECTION_LOST = "It has lost its link to another replica."
# The causes of a lost device or link, by a pattern in the text of the error.
_HINTS = {
    r"busy or unavailable": "Its GPU is in exclusive mode and another program has it; see `abreast devices`.",
    r"no kernel image|not compatible with the current PyTorch": (
        "This build of torch has no code for its GPU. Install one that was built for that generation."
    ),
    r"driver version is insufficient|driver on your system is too old|Driver/library version mismatch": (
        "The NVIDIA driver does not suit this build of torch. Update it, and reboot if it was just updated."
    ),
    r"uncorrectable|unspecified launch failure|fallen off the bus|launch timed out": (
        "Its GPU has failed. Look for Xid errors in `dmesg`, and check its power and cooling."
    ),
    r"/dev/shm|shared memory segment": (
        "NCCL has too little shared memory. Start the container with --shm-size 1g or --ipc host."
    ),
    r"Connection (closed|reset|refused|timed out)|No route to host|Network is unreachable|Broken pipe"
    r"|ncclRemoteError|Socket Timeout|Failed to (recv|send)": _CONNECTION_LOST,
    r"NCCL error|nccl(UnhandledCuda|System|Internal)Error": (
        "NCCL cannot use a link between the GPUs. NCCL_DEBUG=WARN shows which; NCCL_P2P_DISABLE=1 avoids the "
        "direct ones."
    ),
}


def explain_error(error: Exception, rank: int, recipe: Recipe | None, gpu: Gpu | None) -> ReplicaError:
    """Returns the error to send to the launcher. It has a traceback only if the bug may be in abreast."""
    text = str(error)
    failed = f"Replica {rank} failed."
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _OUT_OF_MEMORY.search(text):
        half = recipe.slice_size // 2 if recipe else 0
        remedy = f"Try --slice-size {half}: the batch stays the same." if half else ""
        return ReplicaError(f"{failed} {_out_of_memory_text(error, recipe, gpu)}", rank, "memory", remedy)
    if isinstance(error, RuntimeError):
        if match := _KERNEL_BUG.search(text):
            return ReplicaError(
                f"{failed} A CUDA kernel has failed ({match[0]}). That is nearly always a bug in the model "
                f"or the loss, such as an index out of range.{_user_line(error, recipe)}",
                rank,
                "error",
                "For the exact line, run with --devices cpu, or with CUDA_LAUNCH_BLOCKING=1 and --no-graphs.",
            )
        for pattern, hint in _HINTS.items():
            if match := re.search(pattern, text):
                blamed = None if hint == _CONNECTION_LOST else rank
                return ReplicaError(
                    f"{failed} {hint} {_nccl_report(text) or f'({match[0]})'}", blamed, "lost"
                )
    for reference in recipe.user_code.values() if recipe else ():
        if user_frames(reference, error):
            return ReplicaError(f"{failed} {describe_error(reference, error)}", rank, "error")
    if cause := describe_system_error(error):
        return ReplicaError(f"{failed} {cause}", rank, "error")
    trace = "".join(traceback.format_exception(error)).rstrip()
    return ReplicaError(f"{failed}\n{trace}", rank, "error")


def _user_line(error: Exception, recipe: Recipe | None) -> str:
    references = recipe.user_code.values() if recipe else ()
    frames = [frame for reference in references for frame in user_frames(reference, error)]
    return f" It happened at or before line {frames[-1].lineno} of {frames[-1].filename}." if frames else ""


def _nccl_report(text: str) -> str:
    """Returns NCCL's status and the line after "Last error:", which alone says what has gone wrong."""
    if not (status := re.search(r"nccl\w+Error|ncclInvalid\w+", text) or re.search("NCCL error", text)):
        return ""
    last_error = " ".join(text.partition("Last error:")[2].partition("Exception raised from")[0].split())
    return (
        f"{NCCL_REPORT}{status[0]}: {last_error.rstrip('.')}." if last_error else f"{NCCL_REPORT}{status[0]}."
    )


def _out_of_memory_text(error: Exception, recipe: Recipe | None, gpu: Gpu | None) -> str:
    status = re.search(r"CU\w+_STATUS_\w+", str(error))
    parts = [f"{status[0]} nearly always means that the GPU is out of memory."] if status else []
    if gpu and gpu.status:
        others = [p for p in gpu.status.processes or () if p.pid != os.getpid() and p.memory]
        parts += [f"On cuda:{gpu.index}, {p} holds {format_bytes(p.memory or 0)}." for p in others]
    if recipe and recipe.slice_size > 1:
        parts.append(f"A slice of {recipe.slice_size} images does not fit in its memory.")
    return " ".join(parts) or "It has run out of memory."
