"""The output of `abreast why` about a run or a script: its text, and the timeline of `--trace`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from abreast.config.errors import InputError
from abreast.config.wording import count
from abreast.report.text import (
    ON_CACHED_FEATURES,
    duration,
    labelled_lines,
    ledger_lines,
    plan_text,
    speed_text,
    wrapped,
)
from abreast.runs.files import atomic_write
from abreast.runs.ledger import PHASE_OF, Ledger, Span, training_seconds
from abreast.why.compute import is_oversubscribed
from abreast.why.diagnosis import Diagnosis
from abreast.why.finding import MIN_SHARE, Finding
from abreast.why.measurements import RunMeasurements
from abreast.why.parts_text import parts_lines
from abreast.why.scaling import slice_size_on
from abreast.why.script.diagnosis import ScriptDiagnosis
from abreast.why.script.measurements import ScriptMeasurements

_VERDICTS = {
    "startup": "start-up takes longer than training",
    "input": "the devices wait for images",
    "copy": "the devices wait for images to be copied to them",
    "compute": "the time goes into the model itself",
    "exchange": "the devices wait for the gradient all-reduce",
    "peers": "replicas wait for a slower one",
    "eval": "validation holds up the training",
    "checkpoint": "saving checkpoints holds up the training",
    "other": "the steps are so short that the training loop's overhead dominates",
}
_SCRIPT_VERDICTS = _VERDICTS | {"other": "the time goes into the script's own code, outside the model"}
_NO_FINDINGS = f"Nothing else costs as much as {MIN_SHARE:.0%} of it."


def verdict_text(diagnosis: Diagnosis | ScriptDiagnosis) -> str:
    """Returns the phase that loses the most time, a colon, and what that means."""
    verdicts = _VERDICTS if isinstance(diagnosis, Diagnosis) else _SCRIPT_VERDICTS
    text = f"{diagnosis.verdict}: {verdicts[diagnosis.verdict]}."
    return text if diagnosis.findings else f"{text} {_NO_FINDINGS}"


def finding_lines(findings: Sequence[Finding], *, numbered: bool = True) -> list[str]:
    """Returns a list of the findings, each followed by its remedy."""
    lines = []
    for number, finding in enumerate(findings, 1):
        lines += wrapped(finding.text, f"{number}. " if numbered else " - ", "   ")
        lines += wrapped(_remedy_text(finding), "   -> ", "      ")
    return lines


def _remedy_text(finding: Finding) -> str:
    effects = remedy_effects(finding)
    return f"{finding.remedy}  ({', '.join(effects)})" if effects else finding.remedy


def _explanation_lines(diagnosis: Diagnosis | ScriptDiagnosis) -> Iterator[str]:
    """Yields all that follows the ledger for both a run and a script, with a blank line before each part."""
    run = diagnosis.run
    has_percentages = diagnosis.findings or diagnosis.smaller_losses
    if has_percentages and run.seconds < (1 - MIN_SHARE) * sum(run.mean.ledger.values()):
        yield ""
        yield f"Shares and gains below are of the {duration(run.seconds)} between start-up and the last save."
    if diagnosis.findings:
        yield ""
        yield from finding_lines(diagnosis.findings)
    if diagnosis.smaller_losses:
        yield from ("", "Smaller losses:")
        yield from finding_lines(diagnosis.smaller_losses, numbered=False)
    yield ""
    yield from parts_lines(run)
    if diagnosis.compute_remedies:
        yield from ("", "To compute faster:")
    for remedy in diagnosis.compute_remedies:
        yield from wrapped(_remedy_text(remedy), "-> ", "   ")
        yield from wrapped(remedy.text, "     ", "     ")


def remedy_effects(finding: Finding) -> list[str]:
    """Returns short phrases on what the remedy gains, and on whether it changes the result."""
    effects = []
    if finding.gain:
        effects.append(f"predicted {finding.gain:.2f}x")
    if finding.measured:
        effects.append(f"measured {finding.measured:.2f}x")
    if finding.changes_recipe:
        effects.append("changes the result")
    return effects


def why_lines(diagnosis: Diagnosis) -> Iterator[str]:
    """Yields all that `abreast why` prints about a run."""
    run = diagnosis.run
    speed = speed_text(run.reported.images_per_second, run.reported.backbone_images_per_second)
    yield from labelled_lines("verdict", verdict_text(diagnosis))
    yield f"plan    {plan_text(run.plan)}"
    speed += f", with a batch of {run.recipe.batch_size} over all devices together"
    yield from labelled_lines("speed", speed)
    if run.plan.replicas > 1:
        yield from labelled_lines("", speedup_text(diagnosis))
    yield ""
    yield f"{count(run.reported.steps, 'step')} took {duration(sum(run.mean.ledger.values()))}:"
    yield from ledger_lines(run.mean.ledger)
    yield from _explanation_lines(diagnosis)
    yield ""
    yield from _scaling_table(diagnosis)


def speedup_text(diagnosis: Diagnosis) -> str:
    """Compares a run of several replicas with one, and says how far that is known."""
    run, speedup = diagnosis.run, diagnosis.speedup
    # The estimate leaves out the waiting for a core, which the run's own speed includes.
    is_unlike = is_oversubscribed(run) and not diagnosis.one_device_is_measured
    undisturbed = " That replica is taken never to wait for a core." if is_unlike else ""
    if diagnosis.speedup_is_upper_bound:
        return (
            f"The speed-up over one replica is not known, and is at most {speedup:.2f}: this run has not "
            f"timed slices of two sizes. `abreast why --try` measures it.{undisturbed}"
        )
    origin = "measured" if diagnosis.one_device_is_measured else "estimated; `abreast why --try` measures it"
    return (
        f"That is {speedup:.2f} times one replica's {speed_text(diagnosis.one_device_speed)} with "
        f"--slice-size {slice_size_on(run, 1)} ({origin}): {speedup / run.plan.replicas:.0%} efficiency."
        f"{undisturbed}"
    )


def speed_unit(run: RunMeasurements) -> str:
    return "images/s" + ("" if run.reported.backbone_images_per_second is None else ON_CACHED_FEATURES)


def slice_cost_text(run: RunMeasurements) -> str:
    """Says what the predictions for the same batch rest on."""
    if not (cost := run.plan.slice_cost):
        return "A slice's fixed cost was not measured: the speeds for the same batch assume that it has none."
    text = f"A slice was timed at {_milliseconds(cost.fixed)} plus {_milliseconds(cost.per_image)} per image."
    if cost.contention > 1:
        text += f" The replicas slow each other down: one alone computes {cost.contention:.1f} times as fast."
    return text


def _milliseconds(seconds: float) -> str:
    return f"{float(f'{1000 * seconds:.2g}'):,.10g} ms"


def _scaling_table(diagnosis: Diagnosis) -> Iterator[str]:
    predictions = diagnosis.predictions
    devices_name = "GPUs" if diagnosis.run.plan.on_gpus else "replicas"
    yield f"Predicted speed, in {speed_unit(diagnosis.run)}, on {devices_name} like these:"
    rows = {
        "devices": [str(prediction.devices) for prediction in predictions],
        "the same batch, split among them": [
            rounded_speed(prediction.same_batch) for prediction in predictions
        ],
        "a batch that grows with them": [rounded_speed(prediction.grown_batch) for prediction in predictions],
    }
    for name, cells in rows.items():
        yield f"  {name:<32}" + "".join(f"{cell:>9}" for cell in cells)
    yield from wrapped(slice_cost_text(diagnosis.run), "", "")


def rounded_speed(images_per_second: float | None) -> str:
    """Formats a predicted speed to three significant digits."""
    return "-" if images_per_second is None else f"{float(f'{images_per_second:.3g}'):,.10g}"


def script_lines(diagnosis: ScriptDiagnosis) -> Iterator[str]:
    """Yields all that `abreast why` prints about a script."""
    script = diagnosis.run
    yield from labelled_lines("verdict", verdict_text(diagnosis))
    for label, text in script_summary(script).items():
        yield from labelled_lines(label, text)
    yield ""
    yield f"After {duration(script.mean.startup)} of start-up, {profiled_steps_text(script)}:"
    yield from ledger_lines(without_startup(script.mean.ledger))
    yield from _explanation_lines(diagnosis)
    if diagnosis.caveats:
        yield ""
    for caveat in diagnosis.caveats:
        yield from labelled_lines("note", caveat)


def script_summary(script: ScriptMeasurements) -> dict[str, str]:
    """Returns the script's command, set-up and speed, by the labels that they are shown under."""
    speed = script.per_step_text(training_seconds(script.mean.ledger))
    if script.images:
        speed = (
            f"{speed_text(script.images_per_second)}, {speed} of {script.images / script.steps:,.0f} images"
        )
    return {"script": script.profile.command, "set-up": _setup_text(script), "speed": speed}


def _setup_text(script: ScriptMeasurements) -> str:
    processes = count(len(script.processes), "process", "processes")
    if script.on_cpu:
        parts = [f"{processes} of {count(script.first.host.threads, 'thread')} on the CPU"]
    else:
        parts = [f"{processes} on {', '.join(dict.fromkeys(process.device for process in script.processes))}"]
    if model := script.model:
        parts.append(f"{model.name} in {model.precision}")
        if model.is_channels_last:
            parts.append("channels-last")
    loader = script.first.loader
    parts.append(count(loader.workers, "loader worker") if loader else "no DataLoader")
    return ", ".join(parts)


def profiled_steps_text(script: ScriptMeasurements) -> str:
    seconds = f"{script.seconds:.1f} s" if script.seconds < 10 else duration(script.seconds)
    return f"{count(script.steps, 'step')} took {seconds}"


def without_startup(ledger: Ledger) -> Ledger:
    """Only a script's first steps are profiled, and its start-up would dwarf them."""
    return {phase: seconds for phase, seconds in ledger.items() if phase != "startup"}


_SPAN_NAMES = {
    "slices": "forward and backward",
    "peers": "waiting, then all-reduce",
    "exchange": "periodic sync",
}


def write_trace(path: Path, spans_by_rank: Mapping[int, Sequence[Span]]) -> None:
    """Writes a timeline in Chrome's trace format, which ui.perfetto.dev opens."""
    events: list[dict[str, object]] = []
    for rank, spans in spans_by_rank.items():
        track = {"pid": 1, "tid": rank + 1}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": f"replica {rank}"}, **track})
        for kind, start_seconds, seconds in spans:
            # Both ends are rounded to microseconds alike, because spans that overlap at all are drawn nested.
            start, end = round(start_seconds * 1e6), round((start_seconds + seconds) * 1e6)
            name = _SPAN_NAMES.get(kind, kind.replace("_", " "))
            phase = PHASE_OF.get(kind, "other")
            events.append({"ph": "X", "name": name, "cat": phase, "ts": start, "dur": end - start, **track})
    try:
        with atomic_write(path) as partial:
            partial.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
