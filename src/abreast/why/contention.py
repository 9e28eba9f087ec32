"""The check for other programs and other virtual machines that take the CPU from a run or a script."""

from collections.abc import Iterator

from abreast.config.wording import count, listed
from abreast.runs.cpu_load import CpuLoad
from abreast.why.finding import Finding, ScoredFinding
from abreast.why.measurements import Measurements

MIN_CPUS = 0.05  # that are worth a mention
STOP_OTHER_PROGRAMS = (
    "Find them with `abreast devices`. Stop them, or pin each job to its own cores with taskset."
)
USE_OWN_CORES = "Use a virtual machine with cores of its own."


def load_text(load: CpuLoad) -> str:
    """Returns a sentence or two on who else has used the CPUs."""
    names = f" ({listed(load.programs)})" if load.programs else ""
    others = f"Other programs{names} used {load.others:.1f} of the {count(load.cpus, 'CPU')}."
    if load.stolen < MIN_CPUS:
        return others
    stolen = f"The hypervisor took {_stolen_share(load):.0%} of the CPU time for other virtual machines."
    return f"{others} {stolen}" if load.others >= MIN_CPUS else stolen


def _stolen_share(load: CpuLoad) -> float:
    return load.stolen / max(1.0, load.own + load.stolen)


def other_programs(run: Measurements, *, threads: int, on_cpu: bool) -> Iterator[ScoredFinding]:
    """`threads` is the number with which each rank computes."""
    if not (load := run.load):
        return
    waited = min(load.waiting, load.others, 1.0) * run.seconds
    longest_wait = max(times.cpu_wait for times in run.rank_times)  # of the threads that run the loops
    if not on_cpu:  # a loader that is kept waiting does no harm while it is ahead
        waited = min(waited, longest_wait + run.mean.input)
    elif threads == 1:
        waited = min(waited, longest_wait)
    stolen = _stolen_share(load) * run.seconds
    if not (lost := min(waited + stolen, run.seconds)):
        return
    text = f"{load_text(load)} Training waited for a core up to {run.percent(lost)} of the time."
    remedy = STOP_OTHER_PROGRAMS if waited > stolen else USE_OWN_CORES
    # Several threads also spin while they wait for each other, which is not measured.
    gain = run.gain(lost) if on_cpu and threads == 1 else None
    yield ScoredFinding(lost, Finding("compute", text, remedy, gain))
