"""What `abreast why` says about `compute` and `startup`: from made-up measurements, and from planted ones."""

import dataclasses
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from helpers import abreast, answer, colour_folder, train
from recipes import RESNET, machine, observed, resolved_job
from test_script_findings import LOADER, ON_CPU, process, script_profile

from abreast.config.errors import RunError
from abreast.config.plan import Decision, PlanOverrides
from abreast.engine.messages import BeginTrials, ProfileSlice, TimeSlices
from abreast.launcher.planning import plan_by_rule
from abreast.planner.after_training import ModelMeasurements, measure_after_training
from abreast.planner.compute_profile import slice_profiling
from abreast.planner.job import ResolvedJob
from abreast.planner.speed_options import LIKELY_INT8_GAIN
from abreast.report.display import _RecentProgress
from abreast.report.text import metrics_text
from abreast.runs import compute_profile as kinds
from abreast.runs import startup
from abreast.runs.compute_profile import ComputeProfile, LayerTime
from abreast.runs.cpu_load import CpuLoad
from abreast.runs.events import Preparing, Progress
from abreast.runs.ledger import PhaseTimes
from abreast.runs.process_profile import EditPoints, SourceLine
from abreast.why import savings
from abreast.why.diagnosis import diagnose
from abreast.why.script.diagnosis import diagnose_script
from abreast.why.text import script_lines, why_lines

# Ten images take a second, and reach 40% of the peak.
PROFILE = ComputeProfile(
    {kinds.CONVOLUTION: 0.6, kinds.NORMALISATION: 0.2, kinds.ELEMENTWISE: 0.2},
    (LayerTime("stem", "Conv2d", 0.2, 0.4), LayerTime("norm", "BatchNorm2d", 0.1, 0.3)),
    flops=40e9,
    direct_flops=40e9,
    precision="float32",
    peaks={"float32": 100e9},
    images=10,
)


def diagnosed(profile=None, plan=None, times=None, gpus=0, startup_parts=None, **settings):
    """A run of 1,000 steps of ten images, whose passes take as long as the profile's."""
    totals = PhaseTimes(**{"images": 10_000, "slices": 1000} | (times or {}))
    steps_only = dataclasses.replace(totals, images=10_000)
    settings = {"batch_size": 10, "slice_size": 10, "image_size": (224, 224)} | settings
    run = observed([steps_only], gpus=gpus, cores=8 if gpus else 1, images=1000, **settings)
    profile = dataclasses.replace(PROFILE, **profile or {})
    return diagnose(
        dataclasses.replace(
            run,
            plan=dataclasses.replace(run.plan, **{"compute_profile": profile} | (plan or {})),
            reported=dataclasses.replace(run.reported, times=(totals,), startup_parts=startup_parts),
        )
    )


def gains(diagnosis):
    return {remedy.remedy.partition(":")[0]: remedy.gain for remedy in diagnosis.compute_remedies}


def text_of(diagnosis, lines=why_lines):
    return " ".join(" ".join(lines(diagnosis)).split())


def shares(parts):
    return {part.name: pytest.approx(part.share) for part in parts}


def test_the_ledger_gives_the_totals_and_the_profile_their_parts():
    compute = diagnosed(times={"slices": 1500, "update": 500}).run.compute
    assert compute.share_of_peak == pytest.approx(0.2)
    assert shares(compute.passes) == {"backward": 0.525, "update": 0.25, "forward": 0.225}
    assert shares(compute.layers) == {"stem (Conv2d)": 0.45, "norm (BatchNorm2d)": 0.3, "update": 0.25}
    assert sum(part.share for part in compute.operations) == pytest.approx(1)


def test_near_the_limit_is_an_answer_and_winograd_counts_its_own_multiplications():
    assert "near the limit" not in text_of(diagnosed())
    assert "near the limit" in text_of(diagnosed({"flops": 80e9, "direct_flops": 80e9}))
    winograd = diagnosed({"direct_flops": 120e9})
    assert winograd.run.compute.share_of_peak == pytest.approx(0.4)
    assert "direct convolutions would need 120% to be as fast. That is near the limit" in text_of(winograd)


def test_a_run_without_a_profile_says_so():
    diagnosis = diagnosed(plan={"compute_profile": None}, times={"update": 250})
    assert diagnosis.run.compute.share_of_peak is None
    assert shares(diagnosis.run.compute.passes) == {"forward and backward": 0.8, "update": 0.2}
    assert not diagnosis.compute_remedies
    assert "Compute was not profiled" in text_of(diagnosis)


def test_a_progressive_run_does_less_arithmetic_than_its_profile():
    pixels = (128**2 + 160**2 + 224**2) / 3 / 224**2
    assert diagnosed(progressive=True).run.compute.share_of_peak == pytest.approx(0.4 * pixels, rel=0.01)


def test_each_remedy_is_priced_from_the_part_that_it_saves():
    given = dataclasses.replace(diagnosed().run.plan.overrides, layout="contiguous")
    diagnosis = diagnosed(
        {"peaks": {"float32": 100e9, "bfloat16": 300e9}}, {"overrides": given}, model="resnet50", init="w.pt"
    )
    arithmetic = 0.4 / savings.MATRIX_EFFICIENCY
    saved = {
        "--layout channels-last": 0.8 * savings.CHANNELS_LAST_SAVING,
        "--compile": 0.4 * savings.FUSION_SAVING,
        "--precision bf16": 0.6 * 2 / 3,
        "--image-size 160": 1 - (160 / 224) ** 2,
        "--progressive": 1 - (128**2 + 160**2 + 224**2) / 3 / 224**2,
        "--freeze backbone --views 2 --steps 1000": 1
        - 0.2 * 2 / 10
        - 0.001,  # the convolutions' forward pass
        "--model gernet_m.idstcv_in1k": arithmetic * (1 - 3.0 / 4.1) + (1 - arithmetic) * (1 - 5.2 / 11.1),
    }
    assert gains(diagnosis) == pytest.approx({flags: 1 / (1 - share) for flags, share in saved.items()})
    assert [remedy.changes_recipe for remedy in diagnosis.compute_remedies] == [False] * 2 + [True] * 5
    assert "47% of compute at this CPU's rate" in text_of(diagnosis)
    assert not diagnosis.findings


def gain_of_freezing(layers=PROFILE.layers, times=None, gpus=0, plan=None, **overrides):
    run = diagnosed(gpus=gpus).run
    changes = {
        "overrides": dataclasses.replace(run.plan.overrides, **overrides),
        "machine": dataclasses.replace(run.plan.machine, avx2=True, compiler=True),
        "layout": "channels-last",
    }
    diagnosis = diagnosed({"layers": layers}, changes | (plan or {}), times, gpus, init="w.pt")
    return gains(diagnosis)["--freeze backbone --views 2 --steps 1000"]


def test_the_gain_of_freezing_does_not_rest_on_how_one_pass_has_divided_a_convolutions_time():
    for forward in (0.2, 0.3, 0.45):
        layers = LayerTime("stem", "Conv2d", forward, 0.9 - forward), LayerTime("act", "ReLU", 0.05, 0.05)
        assert gain_of_freezing(layers, tune=False) == pytest.approx(1000 / (350 * 2 / 10 + 1))


def test_freezing_also_saves_loading_validation_and_the_all_reduce():
    times = {"input": 50, "eval": 80, "last_eval": 20, "exchange": 30}
    assert gain_of_freezing(times=times, tune=False) == pytest.approx(1180 / (40 + 1 + 10 + 20))
    # A GPU's seven loading cores needed 500 s for all the images, and a fifth of those remain.
    assert gain_of_freezing(times={"cpu": 7 * 500}, gpus=1) == pytest.approx(10)


def test_freezing_counts_on_int8_only_where_the_planner_would_try_it():
    assert gain_of_freezing() == pytest.approx(1000 / (40 / LIKELY_INT8_GAIN + 1))
    for obstacle in (
        {"tune": False},
        {"int8": False},
        {"precision": "fp32"},
        {"plan": {"precision": "bf16"}},
    ):
        assert gain_of_freezing(**obstacle) == pytest.approx(1000 / 41), obstacle
    assert gain_of_freezing(times={"slices": 4000}) == pytest.approx(4000 / 161)  # at 10% of the peak


def test_another_precision_is_not_suggested_where_it_would_turn_int8_off():
    profile = {"peaks": {"float32": 100e9, "bfloat16": 200e9}}
    assert "--precision bf16" in gains(diagnosed(profile))
    assert "--precision bf16" not in gains(diagnosed(profile, {"int8": True}))


def script_remedies(profile, **changes):
    profile = dataclasses.replace(PROFILE, images=0, steps=1, **profile)
    first = process({"slices": 1, "other": 0}, compute_profile=profile, **ON_CPU, **changes)
    return diagnose_script(script_profile(first)).compute_remedies


def test_a_detectors_large_head_is_still_trained_when_its_backbone_is_frozen():
    names = [*(f"model.{number}.conv" for number in range(40)), *(f"model.40.{n}" for n in range(10))]
    layers = tuple(LayerTime(name, "Conv2d", 0.02 / 3, 0.04 / 3) for name in names)
    (frozen,) = (remedy for remedy in script_remedies({"layers": layers}) if "head" in remedy.remedy)
    assert frozen.gain == pytest.approx(1 / (1 - 0.8 * 2 / 3))


@pytest.mark.parametrize(("library", "is_offered"), [("lightning", True), ("ultralytics", False)])
def test_bf16_on_a_cpu_is_offered_only_if_the_trainer_can_do_it(library, is_offered):
    peaks = {"peaks": {"float32": 100e9, "bfloat16": 300e9}}
    remedies = script_remedies(peaks, edit_points=EditPoints(library, SourceLine("train.py", 9)))
    assert any("bfloat16" in remedy.text for remedy in remedies) == is_offered


@pytest.mark.parametrize(
    ("flag", "changes"),
    [
        ("--compile", {"plan": {"compile": True}}),
        ("--compile", {"plan": {"exact": True}}),
        ("--compile", {"plan": {"decisions": (Decision("compiling", False, 0.9, "slower"),)}}),
        ("--compile", {"times": {"slices": 50}}),
        ("--image-size 160", {"profile": {"operations": {kinds.CONVOLUTION: 0.2, kinds.ATTENTION: 0.8}}}),
        ("--progressive", {"patience": 3}),
        ("--progressive", {"image_size": (32, 32)}),
        ("--progressive", {"times": {"input": 1000, "decode": 1000, "decodes": 1e4, "reads": 1e4}}),
    ],
)
def test_a_remedy_that_would_not_work_is_not_offered(flag, changes):
    assert flag in gains(diagnosed())
    assert flag not in gains(diagnosed(**changes))


@pytest.mark.parametrize(
    ("modules", "shapes", "is_offered"), [(("body",), 2, True), (("body",), 50, False), ((), 1, False)]
)
def test_compiling_is_offered_for_a_detector_if_it_repays_all_shapes(
    monkeypatch, modules, shapes, is_offered
):
    detector = dataclasses.replace(RESNET, has_dynamic_shapes=True, fixed_shape_modules=modules)
    monkeypatch.setattr("recipes.RESNET", detector)
    monkeypatch.setattr(ResolvedJob, "image_shapes", shapes)
    assert ("--compile" in gains(diagnosed(task="detect", fit="keep", centre=1.0))) == is_offered


@pytest.mark.parametrize("on_cpu", [True, False])
def test_a_cheaper_model_is_never_less_accurate(on_cpu):
    compute = diagnosed().run.compute
    for model in savings.COMMON_MODELS:
        name, saving = savings.cheaper_model(compute, model.architecture, on_cpu=on_cpu)
        assert next(each for each in savings._CHEAP_MODELS if each.name == name).top1 >= model.top1
        assert saving.seconds > 0.1 * compute.seconds
        assert ("RTX 3090" in saving.basis) != on_cpu
    assert savings.cheaper_model(compute, "resnet50.fb_swsl_ig1b_ft_in1k", on_cpu=on_cpu) is None


@pytest.mark.parametrize(
    ("model", "gmacs", "direct_gmacs", "convolutions", "total", "cheaper_total"),
    [
        ("resnet18", 1.77, 1.77, 152, 172, 54),
        ("resnet18", 0.70, 1.77, 77, 90, 37),
        ("resnet34", 3.62, 3.62, 283, 308, 97),
        ("resnet34", 1.25, 3.62, 151, 172, 86),
        ("resnet50", 4.05, 4.05, 385, 478, 290),
        ("resnet50", 2.98, 4.05, 286, 334, 200),
    ],
)
def test_a_cheaper_models_price_fits_a_real_cpu(
    model, gmacs, direct_gmacs, convolutions, total, cheaper_total
):
    """Milliseconds per image on one core of an AMD EPYC, without and with our kernels."""
    profile = {
        "operations": {
            kinds.CONVOLUTION: convolutions / total,
            kinds.NORMALISATION: 1 - convolutions / total,
        },
        "flops": 60e9 * gmacs,
        "direct_flops": 60e9 * direct_gmacs,
        "peaks": {"float32": 97e9},
    }
    compute = diagnosed(profile, times={"slices": 10 * total}).run.compute
    _, saving = savings.cheaper_model(compute, model, on_cpu=True)
    assert total - saving.seconds / 10 == pytest.approx(cheaper_total, rel=0.15)


def test_waiting_for_a_core_does_not_change_a_cheaper_models_gain():
    def gain(**times):
        return gains(diagnosed(times=times, model="resnet18"))["--model lcnet_100.ra2_in1k"]

    assert gain(slices=3000, cpu_wait=2000) == pytest.approx(gain())


@pytest.mark.slow
def test_the_listed_activations_are_those_of_the_models():
    for listed in (*savings.COMMON_MODELS, *savings._CHEAP_MODELS):
        sizes = []
        with torch.device("meta"), torch.no_grad():
            model = timm.create_model(listed.architecture).eval()
            for layer in model.modules():
                if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
                    layer.register_forward_hook(lambda *call, sizes=sizes: sizes.append(call[-1].numel()))
            model(torch.empty(1, 3, 224, 224))
        assert sum(sizes) / 1e6 == pytest.approx(listed.activations, abs=0.06), listed.name


def test_a_gpu_that_waits_for_launches_gains_nothing_from_faster_kernels():
    diagnosis = diagnosed(plan={"graphs": False}, times={"slices": 4000}, gpus=1)
    assert shares(diagnosis.run.compute.operations)["waiting for kernel launches"] == 0.75
    assert gains(diagnosis) == {"--graphs": pytest.approx(4)}
    assert diagnosed(plan={"compile": True}, times={"slices": 4000}, gpus=1).run.compute.launch_wait is None
    loading = diagnosed(plan={"graphs": False}, times={"slices": 4000, "cpu": 7 * 2000}, gpus=1)
    assert gains(loading) == {"--graphs": pytest.approx(2)}


def test_cached_features_have_two_speeds():
    times = {"images": 2000, "features": 200, "slices": 250}
    diagnosis = diagnosed(times=times, freeze="backbone", views=2)
    assert "40.0 images/s on cached features (10.0 images/s through the backbone)" in text_of(diagnosis)
    assert shares(diagnosis.run.compute.passes)["steps on cached features"] == 0.2
    assert diagnosis.run.compute.share_of_peak == pytest.approx(0.4 * 0.8)
    assert "Predicted speed, in images/s on cached features" in text_of(diagnosis)
    assert "cached features" not in text_of(diagnosed())


def test_a_speed_says_so_if_all_features_came_from_an_earlier_run():
    diagnosis = diagnosed(times={"images": 0, "slices": 2}, freeze="backbone", views=2)
    assert "5,000 images/s on cached features (no image went through the backbone)" in text_of(diagnosis)


def test_a_run_on_kept_features_is_told_what_its_loading_and_its_percentages_are():
    times = {"images": 0, "slices": 2, "input": 6, "augment": 5, "cpu": 5, "startup": 30}
    text = text_of(diagnosed(times=times, freeze="backbone", views=2))
    assert "augmentation, at 2.5 ms per image" in text  # of the 2,000 views, and not of the steps' 10,000
    assert "each view is loaded once" in text
    assert "Shares and gains below are of the 8 s between start-up and the last save" in text
    assert "Shares and gains" not in text_of(diagnosed(times=times | {"images": 10_000, "startup": 1}))


def test_the_progress_of_steps_on_cached_features_says_so():
    recent, summaries = _RecentProgress(), []
    for stage in ("features", "training"):
        for second in (1, 2):
            recent.add(Progress(0, stage, 10 * second, 40, PhaseTimes(slices=second).ledger))
        summaries.append(recent.summary())
    assert summaries == ["50%, 10.0 images/s, 2 s left", "50%, 10.0 images/s on cached features, 2 s left"]


def test_validating_less_often_is_not_advised_for_cached_features():
    times = {"images": 1000, "features": 200, "slices": 210, "eval": 60}
    assert "--eval-every" in text_of(diagnosed(times=times | {"features": 0}))
    assert "--eval-every" not in text_of(diagnosed(times=times, freeze="backbone", views=1))


def test_smaller_losses_are_listed_under_the_findings():
    diagnosis = diagnosed(times={"eval": 80, "other": 10})
    assert (diagnosis.verdict, diagnosis.findings) == ("compute", [])
    assert [loss.text for loss in diagnosis.smaller_losses] == ["Validation takes 7% of the time."]
    assert "Smaller losses: - Validation takes 7% of the time. -> --eval-every" in text_of(diagnosis)
    script = diagnose_script(script_profile(process({"eval": 0.008}, val_loader=LOADER)))
    assert not script.findings
    assert [loss.phase for loss in script.smaller_losses] == ["eval"]


def test_other_programs_can_be_a_smaller_loss():
    load = CpuLoad(8, own=1.0, others=7.0, waiting=0.08)
    run = diagnosed(times={"cpu_wait": 80}).run
    profile = script_profile(process({"slices": 1, "other": 0, "cpu_wait": 0.08}, **ON_CPU))
    for diagnosis in (
        diagnose(dataclasses.replace(run, reported=dataclasses.replace(run.reported, load=load))),
        diagnose_script(dataclasses.replace(profile, load=load)),
    ):
        assert not any("Other programs" in finding.text for finding in diagnosis.findings)
        assert ["a core up to 8%" in loss.text for loss in diagnosis.smaller_losses] == [True]


@pytest.mark.parametrize(
    ("part", "text", "remedy"),
    [
        ("first frames", "80% of it went into drawing the renderer's first frames", "--frames"),
        ("trials", "80% of it went into timing trials", "--no-tune"),
        ("kernel checks", "80% of it went into building and checking our CPU kernels", "cached"),
        ("from a later release", "not timed separately", "py-spy"),
        (None, "longer than the training.", "An earlier release"),
    ],
)
def test_slow_startup_names_the_part_that_took_the_time(part, text, remedy):
    parts = part and {"imports": 10, part: 80}
    (finding,) = diagnosed(times={"startup": 100, "slices": 20}, startup_parts=parts).findings
    assert text in finding.text
    assert remedy in finding.remedy


def test_the_startup_timer_gives_each_second_to_one_part(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(startup, "time", clock)
    timer = startup.StartupTimer()
    emit = timer.watching(lambda _: None)
    clock.now += 1
    with timer.part("listing"):
        for what, seconds in [("downloading a", 2), ("downloading a", 4), ("listing images", 8)]:
            clock.now += seconds
            emit(Preparing(what, 0))
        with timer.part("imports"):
            clock.now += 16
    assert timer.seconds == {"listing": 10, "downloads": 4, "imports": 16}


def test_a_script_gets_edits_with_their_gains():
    profile = dataclasses.replace(PROFILE, images=0, steps=1, image_side=224, architecture="resnet50")
    line = SourceLine("train.py", 7)
    first = process({"slices": 1, "other": 0}, {"is_channels_last": False}, compute_profile=profile, **ON_CPU)
    first = dataclasses.replace(
        first,
        times=dataclasses.replace(first.times, startup=100),
        startup_parts={"imports": 5, "script": 95},
        startup_site=line,
    )
    diagnosis = diagnose_script(script_profile(first))
    layout, slow_start = diagnosis.findings
    assert diagnosis.verdict == "compute"
    assert layout.gain == pytest.approx(1 / (1 - 0.8 * savings.CHANNELS_LAST_SAVING))
    assert slow_start.text.endswith("95% of it went into the script's own code, most often at train.py:7.")
    text = text_of(diagnosis, script_lines)
    for words in ("40% of the device's peak", "its `.compile()`", "images of 160 pixels", "gernet_m"):
        assert words in text


@pytest.mark.parametrize(("run_seconds", "images"), [(10, None), (30, 2), (300, 7), (30_000, 12)])
def test_profiling_takes_a_small_share_of_a_run(run_seconds, images):
    job = resolved_job(machine(1), batch_size=32, slice_size=32)
    plan = dataclasses.replace(plan_by_rule(PlanOverrides(), job), compile=True)
    request = slice_profiling(job, plan, 0.2, run_seconds)
    assert (request and (request.images, request.plan.compile)) == (images and (images, False))


@pytest.mark.parametrize(
    ("failing", "measured", "restarts"),
    [(None, [True, True], 0), (ProfileSlice, [True, False], 1), (TimeSlices, [False, False], 1)],
)
def test_a_failed_measurement_after_training_loses_nothing_else(failing, measured, restarts):
    requests, restarted = [], []

    def request_all(request, _):
        requests.append(type(request))
        if type(request) is failing:
            raise RunError("out of memory")
        return [{size: size / 10 for size in request.sizes} if isinstance(request, TimeSlices) else PROFILE]

    pool = SimpleNamespace(request_all=request_all, restart=lambda: restarted.append(True))
    job = resolved_job(machine(1), batch_size=32, slice_size=32)
    arguments = pool, job, plan_by_rule(PlanOverrides(), job), diagnosed().run.reported
    result = measure_after_training(*arguments, ModelMeasurements(None, None))
    assert ([each is not None for each in result], len(restarted)) == (measured, restarts)
    assert requests == [BeginTrials, TimeSlices, ProfileSlice][: 2 if failing is TimeSlices else 3]
    if not failing:
        assert (measure_after_training(*arguments, result), len(requests)) == (result, 3)


@pytest.mark.parametrize(("classes", "text"), [(3, "top1 50.0%"), (6, "top1 50.0%, top5 100.0%")])
def test_top5_is_shown_only_where_it_can_be_wrong(classes, text):
    metrics = {"top1": 0.5, "top5": 1} | {f"images/{number}": 9 for number in range(classes)}
    assert metrics_text("classify", metrics) == text


MODEL = """
import time, torch

class Slow(torch.nn.Module):
    def forward(self, x):
        time.sleep(0.04)
        return x

def model(classes):
    layers = torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 8), torch.nn.Dropout(), Slow()
    return torch.nn.Sequential(*layers, torch.nn.Linear(8, classes))
"""
SCRIPT = """
import sys
time.sleep(0.5)
torch.manual_seed(0)
net = model(2)
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
for step in range(8):
    if step == 3 and "own" in sys.argv:
        with torch.profiler.profile() as own:
            torch.ones(2, 2).mm(torch.ones(2, 2))
        assert "aten::mm" in [event.name for event in own.events()]
    net(torch.randn(4, 3, 16, 16)).square().mean().backward()
    optimizer.step()
"""


def assert_finds_the_slow_layer(why):
    compute = why["compute"]
    assert compute["parts"][0]["name"] == "3 (Slow)"
    assert sum(part["share"] for part in compute["parts"]) == pytest.approx(1)
    assert (compute["operations"][0]["name"], compute["passes"][0]["name"]) == ("Python", "forward")
    assert 0 < compute["share_of_peak"] < 0.01
    assert sum(part["share"] for part in why["startup"]["parts"]) == pytest.approx(1)


@pytest.mark.slow
def test_a_run_s_slow_layer_is_named():
    Path("slow.py").write_text(MODEL)
    for split, images in (("train", 8), ("val", 2)):
        colour_folder(Path("data", split), images, side=16)
    flags = "--model slow.py:model --image-size 16 --batch-size 8 --steps 20 --replicas 1 --no-tune"
    train(Path("data"), "run", flags)
    why = answer("why", "run")
    assert_finds_the_slow_layer(why)
    parts = {part["name"] for part in why["startup"]["parts"]}
    assert {"imports", "listing", "model", "profiling"} <= parts
    assert not parts & {"first frames", "trials"}
    abreast("report", "run", "--images", 0)
    assert "3 (Slow)" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_a_script_s_slow_layer_and_start_up_are_named():
    Path("train.py").write_text(MODEL + SCRIPT)
    result = abreast("why", "--json", "--run", "run", "--", sys.executable, "train.py")
    assert_finds_the_slow_layer(json.loads(result.stdout))
    assert "profiler" not in result.stderr.lower()
    (first,) = json.loads(Path("run/script.json").read_text())["processes"]
    assert first["startup_parts"]["script"] > 0.3
    assert first["compute_profile"]["flops"] == 3 * 2 * 4 * (2 * 768 * 8 + 3 * 8 * 2)


@pytest.mark.slow
def test_a_script_s_own_profiler_still_works():
    Path("train.py").write_text(MODEL + SCRIPT)
    why = json.loads(abreast("why", "--json", "--", sys.executable, "train.py", "own").stdout)
    assert (why["status"], why["steps"]) == (0, 6)
    assert_finds_the_slow_layer(why)
