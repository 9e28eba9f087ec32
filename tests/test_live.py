"""Training on frames that are rendered during the run."""

import collections
import contextlib
import json
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from helpers import (
    FORK_SERVER_ENV,
    SPY,
    abreast,
    answer,
    checkpoint_steps,
    events,
    model_bytes,
    notes,
    refusal,
    spied,
    train,
    train_arguments,
    wait_until,
    weights,
    with_rounded_loss,
)
from planting import without_other_programs
from recipes import machine, observed, resolved_job
from renderers import FIRST_FRAMES
from test_multi_node import free_port, operator_environment

from abreast.config.errors import InputError
from abreast.config.plan import PlanOverrides
from abreast.data.live.renderer_pool import RendererPool
from abreast.data.live.ring import Frame, FrameChannel, FrameSchedule, RenderCost, Ring
from abreast.data.sources.saved_frames import RendererInfo
from abreast.hardware.gpu_status import GpuStatus
from abreast.hardware.machine import Gpu
from abreast.planner.devices import usable_devices
from abreast.planner.rules import choose_plan, with_renderers
from abreast.runs.ledger import PhaseTimes
from abreast.why.diagnosis import diagnose

HERE = Path(__file__).parent
SPYING = f"{SPY} --no-flip --val-frames 8 --batch-size 4 --slice-size 2"
POSE = (
    "--model nets:noisy --image-size 16 --angles turn --val-frames 8 --batch-size 12 --slice-size 2 "
    "--jitter 0.1"
)


def live(name):
    return f"{HERE / 'renderers.py'}:{name}"


def spy_on(name, flags, **env):
    """Returns the result, and the numbers of the frames that were trained on and validated."""
    result = train(live(name), "run", f"{SPYING} {flags}", env={"SPY": "spy"} | env)
    return result, seen(True), seen(False)


def seen(training):
    calls = (call for call in spied("spy") if call["training"] == training)
    return sorted(red + 256 * green for call in calls for red, green in call["frames"])


def running_renderers():
    return {
        int(path.name.partition("-")[2]): path.read_text().splitlines() for path in Path().glob("renderer-*")
    }


@pytest.mark.slow
def test_each_frame_is_rendered_once_in_another_process_and_validation_frames_are_held_out():
    result, trained, validated = spy_on(
        "numbered", "--steps 30 --replicas 2 --renderers 3 --loader-threads 2"
    )
    assert trained == [*range(FIRST_FRAMES, FIRST_FRAMES + 120)]
    assert set(validated) == set(range(8))
    assert result["images"] == 120
    assert result["metrics"].keys() >= {"top1", "top5"}
    drawn = [json.loads(line) for lines in running_renderers().values() for line in lines]
    assert sorted(each["index"] for each in drawn if each["index"] >= FIRST_FRAMES) == trained
    assert not any(each["has_torch"] for each in drawn)
    assert not running_renderers().keys() & {call["pid"] for call in spied("spy")}
    assert not any(map(psutil.pid_exists, running_renderers()))
    assert answer("eval", "run")["metrics"] == with_rounded_loss(result["metrics"], 1e-5)
    assert answer("eval", "run", live("numbered"), "--val-frames", 5)["images"] == 5


@pytest.mark.slow
def test_reuse_sets_how_often_each_frame_is_trained_on():
    _, trained, _ = spy_on("numbered", "--steps 24 --reuse 3 --replicas 2")
    assert collections.Counter(trained) == dict.fromkeys(range(FIRST_FRAMES, FIRST_FRAMES + 32), 3)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    run = tmp_path_factory.mktemp("straight") / "run"
    train(
        live("pose"), run, f"{POSE} --steps 30 --reuse 2 --exact --replicas 1 --renderers 1 --save-every 13"
    )
    return run


@pytest.mark.slow
def test_a_replayable_renderer_resumes_to_the_same_bytes_on_another_plan(uninterrupted):
    shutil.copytree(uninterrupted, "run")
    Path("run/model.safetensors").unlink()
    for path in sorted(Path("run/checkpoints").iterdir()):
        if int(path.name.split("-")[1]) > 13:
            path.unlink()
    assert checkpoint_steps("run")[-1] == 13
    assert "other targets than when the run began" in refusal("resume", "run", env={"SHIFT": 1})
    stderr = abreast("resume", "run", "--replicas", 3, "--renderers", 2).stderr
    assert "live frames, replayable" in stderr
    assert "from step 13" in stderr
    assert model_bytes("run") == model_bytes(uninterrupted)


@pytest.mark.slow
def test_two_machines_render_separate_frames_and_give_the_same_bytes(uninterrupted, background):
    flags, port = f"{POSE} --steps 30 --reuse 2 --exact --replicas 1", free_port()
    commands = [
        background(
            *train_arguments(live("pose"), f"run{n}", flags),
            env=FORK_SERVER_ENV | operator_environment(n, 2, "127.0.0.1", port),
        )
        for n in range(2)
    ]
    for command in commands:
        command.ends_with(0)
    assert model_bytes("run1") == model_bytes(uninterrupted)


@pytest.mark.slow
def test_another_seed_renders_other_frames_and_keeps_the_validation_set(uninterrupted):
    train(live("pose"), "run", f"{POSE} --steps 2 --seed 1")
    assert not torch.equal(weights("run")["head.weight"], weights(uninterrupted)["head.weight"])
    assert Path("run/data.safetensors").read_bytes() == (uninterrupted / "data.safetensors").read_bytes()


@pytest.mark.slow
def test_a_renderer_that_dies_hangs_raises_or_is_stopped_is_replaced_and_no_frame_is_lost():
    result, trained, _ = spy_on("unruly", "--steps 50 --replicas 2 --renderers 1 --stall-limit 2")
    assert trained == [*range(FIRST_FRAMES, FIRST_FRAMES + 200)]
    for fault in ("left with exit status 3", "has drawn nothing for 2 s", "ZeroDivisionError"):
        assert fault in notes("run")
    assert "Replica" not in notes("run")
    assert result["ledger"]["input"] > 3
    assert without_other_programs(answer("why", "run"))["verdict"] == "input"


@pytest.mark.slow
def test_a_renderer_that_leaks_is_replaced():
    _, trained, _ = spy_on("leaking", "--steps 100 --replicas 1 --renderers 1 --renderer-memory 150MB")
    assert trained == [*range(FIRST_FRAMES, FIRST_FRAMES + 400)]
    assert "has grown from" in notes("run")
    assert len(running_renderers()) > 1


@pytest.mark.slow
def test_a_renderer_that_keeps_failing_stops_the_run_with_its_traceback_and_loses_nothing():
    stderr = abreast(
        *train_arguments(live("broken"), "run", f"{SPYING} --steps 20 --replicas 2"), status=1
    ).stderr
    assert 'raise KeyError("no such texture")' in stderr
    assert "went wrong 3 times in a row" in stderr
    assert checkpoint_steps("run")[-1] == 10
    Path("mended").touch()
    assert answer("resume", "run")["steps"] == 20


@pytest.mark.parametrize("flags", ["--replicas 1 --loader-threads 2", "--replicas 2 --renderers 2"])
@pytest.mark.slow
def test_a_finite_stream_ends_the_run_and_repeats_nothing_after_a_crash(flags):
    result, trained, validated = spy_on(
        "counting", f"--steps 500 {flags}", FRAMES=FIRST_FRAMES + 47, DIES_AT=FIRST_FRAMES + 20
    )
    assert (result["steps"], result["images"]) == (75, 300)
    assert (trained, set(validated)) == ([*range(8, 308)], set(range(8)))
    assert "not replayable" in notes("run")
    assert "its last 3 frames made no whole batch" in notes("run")
    assert ("draws the same frames as another" in notes("run")) == ("--renderers" in flags)
    assert answer("eval", "run")["images"] == 8


@pytest.mark.slow
def test_a_stream_that_starts_over_in_another_order_keeps_its_validation_frames_out():
    _, trained, validated = spy_on("shuffled", "--steps 500 --replicas 1 --renderers 1")
    assert len(trained) > 500
    assert not set(trained) & set(validated)


@pytest.mark.slow
def test_a_stream_rewinds_when_replicas_restart():
    dies = "if calls == 70 and not os.path.exists('died'): open('died', 'w'); os._exit(1)"
    flags = "--steps 500 --replicas 1 --save-every 30"
    result, trained, _ = spy_on("counting", flags, FRAMES=FIRST_FRAMES + 44, SPY_DOES=dies)
    assert (result["steps"], set(trained)) == (75, set(range(8, 308)))


@pytest.mark.slow
def test_a_signal_is_handled_while_waiting_for_frames(background):
    command = background(
        *train_arguments(live("stuck"), "run", f"{SPYING} --steps 99 --replicas 2 --renderers 1"),
        env=FORK_SERVER_ENV,
    )
    command.until(lambda: Path("stuck").exists() and events("run", "stepped"))
    command.process.terminate()
    command.ends_with(143, 30)
    assert 0 < checkpoint_steps("run")[-1] <= 5


@pytest.mark.slow
def test_streams_of_five_three_and_no_batches_are_all_trained_on():
    result, trained, _ = spy_on("unequal", "--steps 500 --replicas 2 --renderers 3")
    assert trained == [*range(8, FIRST_FRAMES + 20), *range(1000, 1012)]
    assert result["images"] == len(trained)


@pytest.mark.slow
def test_a_stream_that_is_over_within_its_first_frames_is_trained_on_once():
    flags = f"{SPY} --no-flip --batch-size 8"
    result = train(live("counting"), "run", flags, env={"FRAMES": 50, "SPY": "spy"})
    assert (result["steps"], seen(True), set(seen(False))) == (5, [*range(10, 50)], set(range(10)))
    arguments = train_arguments(live("counting"), "other", f"{SPY} --batch-size 64")
    assert "less than one batch of 64" in refusal(*arguments, env={"FRAMES": 50})


@pytest.mark.slow
def test_a_render_engine_may_run_the_loop_and_reuse_its_buffer():
    result, trained, _ = spy_on("engine", "--steps 500")
    assert trained == [*range(8, FIRST_FRAMES + 40)]
    assert "mae/value" in result["metrics"]


@pytest.mark.slow
def test_boxes_from_a_renderer_are_learnt():
    flags = "--model nets:one_stage --image-size 64x96 --val-frames 20 --steps 150 --lr 0.005 --jitter 0"
    assert train(live("square"), "run", flags)["metrics"]["map50"] > 0.8


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        (
            "reshaped",
            "--steps 9",
            f"frame {FIRST_FRAMES + 9}: its target is one number, and was 2 numbers before",
        ),
        ("with_alpha", "", r"not uint8 of shape (8, 8, 4)"),
        (
            "latecomer",
            "--steps 9",
            "'c' was in none of the first frames. In a new run, name all with --classes",
        ),
        ("numbered", "--epochs 1", "no epochs"),
        ("pose", "--angles tunr", "Did you mean turn?"),
    ],
)
@pytest.mark.slow
def test_invalid_renderers_are_refused(name, flags, message):
    assert message in refusal(*train_arguments(live(name), "run", f"{SPYING} {flags}"))


@pytest.mark.slow
def test_a_renderer_that_only_looks_replayable_is_detected():
    train(live("moody"), "run", f"{SPYING} --steps 1")
    assert "gives other targets when it is asked for a frame again" in notes("run")


@pytest.mark.slow
def test_why_blames_a_slow_renderer_and_estimates_both_remedies():
    train(live("slow"), "run", f"{SPYING} --steps 50 --renderers 1 --replicas 1")
    why = without_other_programs(answer("why", "run"))
    gains = {name: f["gain"] for f in why["findings"] for name in f["settings"] if f["phase"] == "input"}
    assert why["verdict"] == "input"
    assert gains.keys() == {"renderers", "reuse"}
    assert min(gains.values()) > 1.5
    assert "first frames" in [part["name"] for part in why["startup"]["parts"]]


def test_more_renderers_are_not_advised_where_the_cores_are_busy():
    times = PhaseTimes(
        slices=60, cpu_wait=40, input=10, images=6400, frames=12800, render=100, render_cpu=100
    )
    run = observed([times] * 2, cores=2, batch_size=32, slice_size=16, frames="frames.tar", views=0)
    (finding,) = diagnose(replace(run, plan=replace(run.plan, renderers=2))).findings
    assert "the cores are all busy" in finding.text
    assert (finding.changes_recipe, [*finding.settings]) == (True, ["reuse"])


@pytest.mark.slow
def test_renderers_end_with_a_launcher_that_is_killed(background):
    command = background(*train_arguments(live("numbered"), "run", f"{SPYING} --steps 1000000 --renderers 2"))
    command.until(lambda: len(running_renderers()) == 2)
    command.process.kill()
    command.ends_with(-9, 10)


def test_the_ring_buffer_blocks_a_fast_renderer_and_returns_a_restarted_ones_claim():
    ring, frame = (
        Ring(range(100), slots=4, slot_bytes=99, readers=2),
        Frame(np.zeros((2, 2, 3), np.uint8), b"1"),
    )
    assert [ring.claim(0), ring.claim(1), ring.claim(0)] == [0, 1, 0]
    assert [ring.append(frame, RenderCost()) for _ in range(3)] == [True, True, False]
    ring.put(1, frame, RenderCost())
    assert (ring.has(range(1, 4)), ring.has(range(2))) == (True, False)
    ring.release(0, 4)
    assert ring.claim(1) is None
    ring.release(1, 1)
    assert (ring.claim(1), ring.used_slots) == (4, 4)


FAKE_EGL = r"""
#include <stdlib.h>
#include <string.h>
static unsigned devices(int most, void **found, int *count) {
    for (long n = 0; n < 3; n++) found[n] = (void *)(n + 1);
    *count = 3;
    return 1;
}
/* It lists the cards in the opposite order to CUDA, and has no ordinal for one that CUDA is not to see. */
static unsigned attribute(void *device, int name, long *value) {
    *value = 0;
    return name == 0x323A && 3 - (long)device == getenv("CUDA_VISIBLE_DEVICES")[4] - '0';
}
void *eglGetProcAddress(const char *name) {
    return strstr(name, "Attrib") ? (void *)attribute : (void *)devices;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for its stand-in for EGL")
def test_each_renderer_gets_its_gpu_index_and_a_distinct_seed(monkeypatch):
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", "libEGL.so.1"], input=FAKE_EGL, text=True, check=True
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd())
    gpus = [Gpu(n, "A100", 1, (8, 0), GpuStatus(n, uuid=f"GPU-{n}")) for n in (2, 0)]
    ring, read, identities = Ring(range(10**9), 16, 2**12, 1), [], {}

    def both_have_drawn():
        pool.check(print)
        if ring.has(range(len(read), len(read) + 16)):
            read.extend(json.loads(ring.frame(n).target) for n in range(len(read), len(read) + 16))
            ring.release(0, len(read))
        identities.update((found["ABREAST_RENDERER"], found) for found in read)
        return len(identities) == 2

    with contextlib.closing(RendererPool(PlanOverrides())) as pool:
        pool.open(live("identified"), 0, gpus, print)
        pool.render(FrameChannel(ring, FrameSchedule(1, 1, (0,)), 0), 2)
        wait_until(both_have_drawn)
    gpu_entries = [(identities[n]["CUDA_VISIBLE_DEVICES"], identities[n]["EGL_DEVICE_ID"]) for n in "01"]
    assert gpu_entries == [("GPU-2", "0"), ("GPU-0", "2")]
    assert all(identities["0"][key] != identities["1"][key] for key in ("ABREAST_SEED", "draw", "pid"))


def test_training_does_not_use_the_renderers_gpu():
    job = resolved_job(machine(gpus=3))
    devices = usable_devices(PlanOverrides(render_devices="cuda:1"), job.machine, job.model_facts, print)
    assert [gpu.index for gpu in devices.gpus] == [0, 2]
    with pytest.raises(InputError, match="leaves cuda:1 to the renderers"):
        usable_devices(
            PlanOverrides(render_devices="cuda:1", devices="cuda:0,1"), job.machine, job.model_facts, print
        )


@pytest.mark.parametrize(
    ("form", "seconds", "cpu", "reuse", "renderers"),
    [
        ("replayable", 0.0001, 0.0001, 1, 1),
        ("replayable", 0.003, 0.003, 1, 6),
        ("replayable", 0.003, 0.003, 3, 2),
        ("replayable", 0.1, 0.1, 1, 8),
        ("replayable", 0.1, 0.001, 1, 32),
        ("generator", 0.1, 0.1, 1, 1),
    ],
)
def test_the_planner_starts_enough_renderers_and_no_more_than_help(form, seconds, cpu, reuse, renderers):
    job = resolved_job(machine(cores=8, gpus=1), frames="frames.tar", reuse=reuse)
    job = replace(
        job,
        data_facts=replace(
            job.data_facts, renderer=RendererInfo(form, False, 512, 256, False, 0, 1, seconds, cpu)
        ),
    )
    plan = choose_plan(PlanOverrides(), job.machine, job.devices, job.model_facts, 1)
    assert with_renderers(plan, PlanOverrides(), job, images_per_second=1000).renderers == renderers


@pytest.mark.slow
def test_the_panda3d_example_runs_with_resnet50():
    flags = "--task regress --model resnet50 --image-size 240x320 --angles yaw"
    flags += " --steps 1 --batch-size 2 --val-frames 2"
    result = train(f"{HERE.parent / 'examples/pose_scene.py'}:render", "run", f"{flags} --no-pretrained")
    assert {f"mae/{name}" for name in ("x", "y", "z", "yaw")} <= result["metrics"].keys()
    assert "other targets" not in notes("run")  # Panda3D, not abreast, is responsible for the pixels
