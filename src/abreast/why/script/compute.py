"""Checks on how a script computes: its use of GPUs, threads and memory, and how its model is set up."""

from collections.abc import Iterator

from abreast.config.wording import count, listed
from abreast.why import contention, savings
from abreast.why.finding import MIN_GAIN, MIN_SHARE, Finding, ScoredFinding, numbered
from abreast.why.script.edits import Change
from abreast.why.script.loader_speed import relative_step_seconds
from abreast.why.script.measurements import ScriptMeasurements, at

# With these variables, glibc's allocator keeps freed memory instead of returning it to the OS.
KEEP_MEMORY_ENV = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
LONG_STEP_SECONDS = 0.05  # of compute. In a shorter step, Python's overhead outweighs the kernels

# The first major CUDA compute capability that has each feature.
TENSOR_CORES_CAPABILITY = 7
BF16_CAPABILITY = 8
MIN_CONVOLUTIONS = 5  # with fewer, the memory format is not worth a finding
_HALF_PRECISIONS = ("float16", "bfloat16")


def _is_cpu_bound(script: ScriptMeasurements) -> bool:
    """Whether the model runs on the CPU in long steps that keep it busy and take most of the time."""
    compute = script.mean.ledger["compute"]
    is_busy = script.first.host.cpu + script.rank_times[0].cpu_wait >= 0.7 * compute
    return script.on_cpu and is_busy and compute >= max(LONG_STEP_SECONDS * script.steps, script.seconds / 2)


def unused_gpus(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    visible = script.first.visible_gpus
    compute = script.mean.ledger["compute"]
    site = script.model.site if script.model else None
    if visible and script.on_cpu:
        text = f"The model{at(site)} is trained on the CPU, while the GPU is idle."
        edit = script.editor.edit({"use_gpu": True}, site)
        yield ScoredFinding(compute, Finding("compute", text, edit.text, site=edit.site))
    if not script.on_gpus:
        return
    rank_gpus = [int(process.device.partition(":")[2] or 0) for process in script.processes]
    model_gpus = (gpu for process in script.processes for model in process.models for gpu in model.gpus)
    used = {*rank_gpus, *model_gpus}
    if not (idle := set(range(visible)) - used):
        return
    text = f"The script can see {visible} GPUs, but never uses {numbered('GPU', idle)}"
    ranks_share_a_gpu = len(set(rank_gpus)) < len(rank_gpus)
    if ranks_share_a_gpu:
        text += f": its {len(rank_gpus)} processes share {numbered('GPU', used)}"
        remedy = 'Call torch.cuda.set_device(int(os.environ["LOCAL_RANK"])) before moving the model.'
    elif script.first.world_size > 1 and not script.first.edit_points.library:
        remedy = f"Launch it with `torchrun --nproc-per-node {visible}`."
    else:
        remedy, site = script.editor.edit({"gpus": visible}, site)
    lost = compute * len(idle) / visible
    finding = Finding(
        "compute",
        f"{text}.",
        remedy,
        script.gain(lost, same_loader=ranks_share_a_gpu),
        changes_recipe=not ranks_share_a_gpu,
        site=site,
    )
    yield ScoredFinding(lost, finding)


def data_parallel(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    """Finds nn.DataParallel on several GPUs. On one it does no harm, as it just calls the module."""
    for model in script.first.models:
        if (site := model.data_parallel) and len(model.gpus) > 1:
            text = (
                f"DataParallel at {site} copies the model to {len(model.gpus)} GPUs in every step, and "
                "drives them all from one Python process."
            )
            edit = script.editor.edit({"gpus": len(model.gpus)}, site)
            remedy = edit.text if script.editor.library_at(site) else f"Remove DataParallel. {edit.text}"
            yield ScoredFinding(0, Finding("compute", text, remedy, site=edit.site))


def too_many_threads(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    cores = script.profile.machine.usable_cores
    threads = sum(process.host.threads for process in script.processes)
    if not script.on_cpu or threads <= max(cores, len(script.processes)):
        return
    if threads > 2 * cores or script.is_significant(script.cpu_wait):  # two per core may do no harm
        text = f"The CPU is oversubscribed: {threads} compute threads take turns on {count(cores, 'core')}."
        yield ScoredFinding(script.cpu_wait, _threads_finding(script, text, gain=None))


def other_programs(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    """They slow every phase down, and so do not decide the verdict."""
    threads = script.first.host.threads
    if not script.on_cpu or threads <= script.cores_per_process:  # or the waits are partly its own doing
        for lost, finding in contention.other_programs(script, threads=threads, on_cpu=script.on_cpu):
            if script.is_significant(lost):
                yield ScoredFinding(lost if lost < MIN_SHARE * script.seconds else 0, finding)


def too_few_threads(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    threads, cores = script.first.host.threads, script.cores_per_process
    workers = script.first.loader.workers if script.first.loader else 0
    if not _is_cpu_bound(script) or 2 * (threads + workers) > cores:
        return
    taken = cores * script.load.others / script.load.cpus if script.load else 0.0
    free_cores = cores - taken - (script.worker_cpu or 0.0) / script.seconds
    if free_cores < threads + 0.5:
        return
    lost = script.mean.ledger["compute"] * (
        1 - relative_step_seconds(free_cores) / relative_step_seconds(threads)
    )
    text = f"Each process computes on only {threads} of the {cores} cores that are available to it."
    yield ScoredFinding(lost, _threads_finding(script, text, script.gain(lost)))


def _threads_finding(script: ScriptMeasurements, text: str, gain: float | None) -> Finding:
    threads = script.cores_per_process
    edit = script.editor.edit({"threads": threads}, script.first.host.threads_site)
    return Finding("compute", text, edit.text, gain, {"threads": threads}, site=edit.site)


def page_faults(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    """Finds time lost because glibc returns the activations' memory to the OS after every step."""
    host, lost = script.first.host, script.page_fault_seconds
    if host.returns_memory and _is_cpu_bound(script) and script.gain(lost) >= MIN_GAIN:
        text = (
            "malloc returns the activations' memory to the OS after every step, and getting it back takes "
            f"{script.percent(lost)} of the time: {host.faults / script.steps:,.0f} page faults per step."
        )
        variables = " ".join(f"{name}={value}" for name, value in KEEP_MEMORY_ENV.items())
        remedy = f"Run the script with `{variables}`. Its memory use then stays at its peak."
        yield ScoredFinding(lost, Finding("compute", text, remedy, script.gain(lost), {"keep_memory": True}))


def wrong_precision(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    """Finds a precision that the hardware only emulates, or full precision on a GPU with tensor cores."""
    model = script.model
    if not model or not script.is_significant(script.mean.slices):
        return
    capability = script.first.capability
    has_tensor_cores = capability >= TENSOR_CORES_CAPABILITY
    has_bf16 = capability >= BF16_CAPABILITY if script.on_gpus else script.profile.machine.bf16
    half: Change = "bf16" if has_bf16 else "fp16"
    precision: Change
    if script.on_gpus and model.precision == "bfloat16" and not has_bf16:
        problem, precision = "which this GPU only emulates", half if has_tensor_cores else "fp32"
    elif script.on_cpu and model.precision in _HALF_PRECISIONS and not has_bf16:
        problem, precision = "which this CPU only emulates", "fp32"
    elif script.on_gpus and model.precision not in _HALF_PRECISIONS and has_tensor_cores:
        problem, precision = "but this GPU has tensor cores for half precision", half
    else:
        return
    text = f"{model.name} at {model.site} computes in {model.precision}, {problem}."
    remedy, site = script.editor.edit({precision: True}, model.site)
    if model.precision == "float64":
        remedy += " Convert the model with .float()."
    gain = None
    if (dtype := savings.faster_dtype(script.compute)) and not savings.waits_for_launches(script.compute):
        saving = savings.other_precision(script.compute, dtype)
        text, gain = f"{text} {saving.basis}", script.gain(saving.seconds)
    yield ScoredFinding(0, Finding("compute", text, remedy, gain, changes_recipe=True, site=site))


def wrong_memory_format(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    """Finds convolutions that would be faster in channels_last. In float32 on a GPU they would not."""
    has_tensor_cores = script.first.capability >= TENSOR_CORES_CAPABILITY
    for model in script.first.models:
        uses_tensor_cores = has_tensor_cores and model.precision in _HALF_PRECISIONS
        would_gain = _is_cpu_bound(script) or (
            uses_tensor_cores and script.is_significant(script.mean.slices)
        )
        if would_gain and model.convolutions >= MIN_CONVOLUTIONS and not model.is_channels_last:
            text = (
                f"The {model.convolutions} convolutions of {model.name} at {model.site} run in the default "
                "channels-first memory format, but this hardware is faster with channels-last."
            )
            edit = script.editor.edit({"channels_last": True}, model.site)
            gain = None
            if script.compute.profile and not savings.waits_for_launches(script.compute):
                saving = savings.channels_last(script.compute)
                text, gain = f"{text} {saving.basis}", script.gain(saving.seconds)
            yield ScoredFinding(0, Finding("compute", text, edit.text, gain, site=edit.site))
            return


def unfrozen_batch_norm(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    """Finds batch norm that still updates its running statistics in a frozen part of a model."""
    if not script.model:  # the optimizer holds copies of the weights, so we cannot tell which are frozen
        return
    for model in script.first.models:
        if model.updating_norms:
            text = (
                f"{model.name} at {model.site} has {count(model.updating_norms, 'batch norm layer')} in "
                "training mode after frozen layers. The running statistics are still updated, so the frozen "
                "part changes anyway."
            )
            parts = listed(f"`{part or model.name}`" for part in model.frozen_parts)
            edit = script.editor.edit({"freeze_norms": parts}, model.site)
            yield ScoredFinding(0, Finding("compute", text, edit.text, changes_recipe=True, site=edit.site))
