"""The sections of the HTML page that show a diagnosis: the verdict, scaling, and a script's profile."""

from collections.abc import Iterator

import numpy as np

from abreast.config.wording import count, format_bytes
from abreast.report.page.chart import Axis, Trace, chart
from abreast.report.page.ledger import Interval, ledger_bar, timeline_and_totals
from abreast.report.page.markup import Markup, aside, colour_class, folded, left_out, table, tag, with_code
from abreast.report.page.plan import machine_text
from abreast.report.page.run_data import RunData
from abreast.report.text import duration, metrics_text, speed_text
from abreast.runs.ledger import PHASES
from abreast.tasks.review import Missing
from abreast.why.diagnosis import Diagnosis
from abreast.why.finding import Finding
from abreast.why.parts_text import peak_text, profile_source_text, shown
from abreast.why.script.diagnosis import ScriptDiagnosis
from abreast.why.script.measurements import ScriptMeasurements
from abreast.why.text import (
    profiled_steps_text,
    remedy_effects,
    rounded_speed,
    slice_cost_text,
    speed_unit,
    speedup_text,
    verdict_text,
    without_startup,
)

MAX_CALL_SITES = 100
MAX_LAYERS = 8


def verdict_section(diagnosis: Diagnosis | Missing) -> Iterator[Markup]:
    if isinstance(diagnosis, Missing):
        yield left_out(diagnosis.reason)
        return
    yield from _verdict_and_findings(diagnosis)
    yield ledger_bar(diagnosis.run.mean.ledger)


def script_verdict_section(diagnosis: ScriptDiagnosis) -> Iterator[Markup]:
    yield from _verdict_and_findings(diagnosis)
    yield ledger_bar(without_startup(diagnosis.run.mean.ledger))
    yield from (aside(with_code(caveat)) for caveat in diagnosis.caveats)


def _verdict_and_findings(diagnosis: Diagnosis | ScriptDiagnosis) -> Iterator[Markup]:
    phase, _, explanation = verdict_text(diagnosis).partition(":")
    yield tag("p", tag("b", phase), ":", explanation, class_=f"verdict {phase}")
    if diagnosis.findings:
        yield tag("ol", map(_finding, diagnosis.findings), class_="findings")
    if diagnosis.smaller_losses:
        losses = tag("ul", map(_finding, diagnosis.smaller_losses), class_="findings")
        yield folded("Smaller losses", losses)


def compute_section(diagnosis: Diagnosis | ScriptDiagnosis | Missing) -> Iterator[Markup]:
    """Yields the parts of compute and of start-up, and the remedies for compute."""
    if isinstance(diagnosis, Missing):
        yield left_out(diagnosis.reason)
        return
    run = diagnosis.run
    yield tag("p", peak_text(run.compute))
    columns = {
        "pass": run.compute.passes,
        "operation": run.compute.operations,
        "layer": run.compute.layers[:MAX_LAYERS],
        f"start-up, {duration(run.mean.startup)}": run.startup_parts,
    }
    tables = (
        table([title, "share"], ([part.name, f"{part.share:.0%}"] for part in shown(parts)), "numbers")
        for title, parts in columns.items()
        if shown(parts)
    )
    yield tag("div", tables, class_="wrap top")
    if source := profile_source_text(run):
        yield aside(source)
    if diagnosis.compute_remedies:
        yield tag("p", "To compute faster:")
        yield tag("ul", map(_finding, diagnosis.compute_remedies), class_="findings")


def _finding(finding: Finding) -> Markup:
    badges = ((" ", tag("span", effect, class_="badge")) for effect in remedy_effects(finding))
    return tag("li", finding.text, tag("p", with_code(finding.remedy), badges, class_="remedy"))


def run_summary(data: RunData, diagnosis: Diagnosis | Missing) -> dict[str, str]:
    """Returns the key figures that go under the verdict. One that is not known yet is empty."""
    history, recipe = data.history, data.run.recipe
    speed = time = ""
    if isinstance(diagnosis, Diagnosis):
        reported = diagnosis.run.reported
        speed = speed_text(reported.images_per_second, reported.backbone_images_per_second)
        time = duration(sum(diagnosis.run.mean.ledger.values()))
        if len(history.attempts) > 1:
            time += " since the last start"
    return {
        "model": recipe.model.name,
        "state": f"{data.state}, step {history.step:,} of {recipe.stage_at(history.step).steps:,}",
        "validation": metrics_text(recipe.task, data.metrics),
        "loss": f"{history.losses[-1].loss:.3f}" if history.losses else "",
        "speed": speed,
        "time": time,
    }


def scaling_section(diagnosis: Diagnosis | Missing) -> Markup:
    """Returns a chart and a table of the speeds that are predicted for more devices."""
    if isinstance(diagnosis, Missing):
        return left_out(diagnosis.reason)
    run = diagnosis.run
    replicas, reported = run.plan.replicas, run.reported
    devices_name = "GPUs" if run.plan.on_gpus else "replicas"
    speed = speed_text(reported.images_per_second, reported.backbone_images_per_second)
    measured = f"{count(replicas, 'replica')} ran at {speed}"
    comparison = f" {speedup_text(diagnosis)}" if replicas > 1 else ""
    rows = (
        [str(p.devices), rounded_speed(p.same_batch), rounded_speed(p.grown_batch)]
        for p in diagnosis.predictions
    )
    text = tag(
        "div",
        tag("p", with_code(f"{measured}.{comparison}")),
        table([devices_name, "same batch", "growing batch"], rows, "numbers"),
        aside(f"Predicted from this run's ledger, in {speed_unit(run)}. {slice_cost_text(run)}"),
    )
    return tag("div", _scaling_chart(diagnosis, devices_name), text, class_="pair")


def _scaling_chart(diagnosis: Diagnosis, devices_name: str) -> Markup:
    run, predictions = diagnosis.run, diagnosis.predictions
    max_devices = predictions[-1].devices
    # Linear scaling starts from the best speed of one device that has its cores to itself.
    one_device = max(predictions[0].same_batch or 0, predictions[0].grown_batch)
    traces = [
        Trace("linear", [(1, one_device), (max_devices, max_devices * one_device)], "plain", "dashed"),
        Trace(
            "same batch", [(p.devices, p.same_batch) for p in predictions if p.same_batch], colour_class(0)
        ),
        Trace("growing batch", [(p.devices, p.grown_batch) for p in predictions], colour_class(1)),
        Trace("measured", [(run.plan.replicas, run.reported.images_per_second)], "measured", "dots"),
    ]
    speeds = Axis.covering([0, *(speed for trace in traces for _, speed in trace.points)])
    return chart("Images per second", Axis.of_counts(max_devices, devices_name), speeds, traces)


def script_timeline(script: ScriptMeasurements, width: int) -> Iterator[Markup]:
    startup, exchange, peers = map(PHASES.index, ("startup", "exchange", "peers"))
    totals = np.array([list(times.ledger.values()) for times in script.rank_times])
    snapshots = zip(*(process.history for process in script.processes), strict=False)
    cumulative = np.array(
        [[[ledger.get(phase, 0.0) for phase in PHASES] for ledger in snapshot] for snapshot in snapshots]
    ).reshape(-1, *totals.shape)
    # A process records each collective as waiting. The all-reduce's share of that is known only overall.
    exchange_share = totals[:, exchange] / (totals[:, exchange] + totals[:, peers]).clip(min=1e-9)
    cumulative[..., exchange] = cumulative[..., peers] * exchange_share
    cumulative[..., peers] *= 1 - exchange_share
    seconds = np.diff([np.zeros_like(totals), *cumulative, totals], axis=0).clip(min=0)
    seconds[..., startup] = 0
    yield from timeline_and_totals([Interval(part) for part in seconds], totals, width)
    yield aside(
        f"After start-up, which is not drawn, {profiled_steps_text(script)}. Later steps were not profiled."
    )


def script_profile_section(script: ScriptMeasurements) -> Iterator[Markup]:
    """Yields the loader, the models and the slowest calls of the script's first process."""
    process = script.first
    rows = [["machine", machine_text(script.profile.machine)]]
    if loader := process.loader:
        arguments = f"num_workers={loader.workers}, persistent_workers={loader.is_persistent}"
        rows.append(["DataLoader", f"{loader.site}, with {arguments}, pin_memory={loader.is_pinned}"])
    for model in process.models:
        rows.append(
            [model.name, f"{model.site}, with {format_bytes(model.trainable_bytes)} of trainable parameters"]
        )
    yield table([], rows)
    if calls := sorted(process.calls, key=lambda call: -call.seconds)[:MAX_CALL_SITES]:
        rows = [
            [str(call.site), call.name, f"{call.steps:,}", f"{call.count:,}", f"{call.seconds:,.2f}"]
            for call in calls
        ]
        yield table(["line", "calls", "in steps", "times", "seconds"], rows, "numbers")
