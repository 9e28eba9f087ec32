"""What is done to a run folder from outside: it is renamed, replaced, tidied up or made unreadable."""

import contextlib
import errno
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from helpers import SPY, checkpoint_steps, events, model_bytes, numbered_folder, train_arguments
from in_process import command

import abreast
from abreast.config.outputs import OperatingPoint
from abreast.config.plan import PlanOverrides
from abreast.launcher.report import report
from abreast.runs import checkpoints
from abreast.runs.checkpoints import CheckpointPruner, write_checkpoint
from abreast.runs.events import Note, Saved
from abreast.runs.folder import read_operating_point, write_model
from abreast.runs.lock import FolderLostError, RunLock
from abreast.runs.logs import EventLog

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="a folder is followed through /proc")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("[!.]*.*")}


@pytest.fixture
def run(finished):
    return Path(shutil.copytree(finished["run"], "run"))


@pytest.fixture
def lock():
    with contextlib.closing(RunLock(Path("run"))) as lock:
        Path("run/run.json").touch()
        yield lock


def train_while(monkeypatch, code, steps):
    """Trains into `run`. The model executes `code` in each step, which is counted in `calls`."""
    numbered_folder("data", range(8))
    monkeypatch.setenv("SPY", "spy")
    monkeypatch.setenv("SPY_DOES", f"import shutil\n{code}")
    flags = f"{SPY} --holdout 0 --batch-size 4 --slice-size 4 --replicas 1 --steps {steps} --save-every 2"
    return command(*train_arguments("data", "run", flags))


@needs_proc
@pytest.mark.slow
def test_a_renamed_folder_keeps_its_run_and_the_one_that_takes_its_name_is_not_touched(finished, monkeypatch):
    """A replica also dies after the rename, so a checkpoint is read from the new place."""
    code = f"""if not os.path.exists('moved') and calls == 4:
    os.rename('run', 'moved'); shutil.copytree({finished["run"]!r}, 'run')
if not os.path.exists('died') and calls == 9:
    open('died', 'w'); os._exit(1)"""
    status, result, messages = train_while(monkeypatch, code, 12)
    assert (status, result["run"], result["steps"]) == (0, "moved", 12)
    assert "The run's folder is now moved" in messages
    assert contents("run") == contents(finished["run"])
    assert events("moved", "started")[-1]["step"] >= 6
    assert checkpoint_steps("moved") == [8, 10, 12]
    assert command("resume", "moved")[1] == result


@needs_proc
@pytest.mark.slow
def test_a_resumed_renderer_run_finds_its_frames_after_a_rename(monkeypatch):
    monkeypatch.setenv("SPY", "spy")
    monkeypatch.setenv("ABREAST_DATA_WAIT", "0")
    renderer = f"{Path(__file__).with_name('renderers.py')}:numbered"
    flags = f"{SPY} --val-frames 8 --batch-size 4 --replicas 1 --steps 2"
    assert command(*train_arguments(renderer, "run", flags))[0] == 0
    monkeypatch.setenv("SPY_DOES", "if calls == 2 and os.path.exists('run'): os.rename('run', 'moved')")
    flags = "--steps=6 --devices=cpu --replicas=1 --no-tune --cache-size=0"
    status, result, messages = command("resume", "run", *flags.split())
    assert status == 0, messages
    assert (result["run"], events("moved", "scored")[-1]["images"]) == ("moved", 8)
    assert 'frames = "frames.tar"' in Path("moved/recipe.toml").read_text()


@pytest.mark.slow
def test_a_run_whose_folder_is_deleted_stops_and_leaves_its_successor_alone(finished, monkeypatch):
    code = f"""if calls == 4:
    os.rename('run', 'bin'); shutil.rmtree('bin', True); shutil.copytree({finished["run"]!r}, 'run')"""
    status, _, messages = train_while(monkeypatch, code, 10**6)
    assert status == 1
    assert "The run's folder, run, has been deleted" in messages.splitlines()[-1]
    assert contents("run") == contents(finished["run"])


@pytest.mark.parametrize("has_proc", [True, False])
@pytest.mark.parametrize("deleted", ["run", "its files"])
def test_no_writer_reaches_a_folder_that_another_command_has_locked_since(monkeypatch, has_proc, deleted):
    if not has_proc:
        monkeypatch.setattr(os, "getpid", lambda: 0)
    with contextlib.closing(RunLock(Path("run"))) as first:
        assert first.folder.link.is_relative_to("/proc") == (has_proc and sys.platform == "linux")
        log = EventLog(lambda _: None)
        log.write_to(first.folder)
        os.unlink("run/.lock")
        if deleted == "run":
            os.rmdir("run")
        second = RunLock(Path("run"))
        log(Note("late"))
        for writing in (write_checkpoint(first.folder, 1), write_model(first.folder, None)):
            with pytest.raises(FolderLostError), writing:
                pass
    assert second.held
    assert os.listdir("run") == [".lock"]
    second.close()


def test_a_run_goes_on_if_only_its_lock_file_is_deleted(lock):
    os.unlink("run/.lock")
    assert lock.folder.path.samefile("run")


@needs_proc
def test_a_report_goes_to_the_folder_that_it_began_in(run):
    def rename(_):
        run.rename("moved")
        run.mkdir()

    report([run], run / "report.html", PlanOverrides(), rename, images=0)
    assert Path("moved/report.html").exists()
    assert not os.listdir(run)


@pytest.mark.parametrize("kept", [slice(0), slice(1), slice(None)], ids=["none", "oldest", "all"])
def test_a_finished_run_without_its_log_is_not_trained_again(run, colours, kept):
    (run / "checkpoints/step-000000003-00000000.safetensors").touch()  # whose checksum is 0
    (run / "events.jsonl").unlink()
    saved = sorted((run / "checkpoints").iterdir())
    for path in set(saved) - set(saved[kept]):
        path.unlink()
    before = contents(run)
    for arguments in (("resume", run), train_arguments(colours, run, "--model smallnet")):
        status, result, messages = command(*arguments)
        assert (status, result["steps"], result["metrics"]) == (0, 40, {})
        assert "is finished already" in messages
        assert "its loss is NaN and it has no metrics. `abreast eval run`" in messages
    with pytest.warns(UserWarning, match="no longer in its log"):
        assert abreast.Run(run).metrics == {}
    if 40 not in checkpoint_steps(run):
        status, _, messages = command("resume", run, "--steps=50")
        assert status == 2
        assert "no valid checkpoint of its last step" in messages
    assert contents(run) == before


def test_a_model_is_not_trained_again_when_an_extension_has_lost_its_checkpoints(run):
    (run / "unfinished.txt").touch()
    shutil.rmtree(run / "checkpoints")
    status, _, messages = command("resume", run)
    assert status == 2
    assert "--init run" in messages


@pytest.mark.parametrize("gone", ["model.safetensors", "checkpoints"])
def test_weights_without_a_run_json_are_not_trained_over(run, colours, gone):
    (run / "run.json").unlink()
    (run / gone).rename("elsewhere")
    before = contents(run)
    status, _, messages = command(*train_arguments(colours, run, "--model lenet"))
    assert status == 2
    assert "has the weights of a run, but no run.json" in messages
    assert contents(run) == before


@pytest.mark.slow
@pytest.mark.parametrize("cause", [errno.EACCES, errno.EIO])
def test_a_checkpoint_that_cannot_be_read_stops_the_resume_and_is_left_as_it_is(run, monkeypatch, cause):
    def fail(_):
        raise OSError(cause, os.strerror(cause))

    (run / "model.safetensors").unlink()
    before = contents(run)
    monkeypatch.setattr(checkpoints, "file_crc", fail)  # the superuser could read a file of any mode
    status, _, messages = command("resume", run, "--devices=cpu", "--replicas=1")
    assert status == 2
    assert f"Cannot read {max(run.glob('checkpoints/*'))} ({os.strerror(cause)})" in messages
    assert contents(run) == before


@pytest.mark.parametrize("pattern", ["checkpoints", "checkpoints/step-000000040-*"])
def test_checkpoints_on_a_disk_that_is_not_mounted_are_not_taken_for_none(run, pattern):
    (path,) = run.glob(pattern)
    path.rename("away")
    path.symlink_to("/unmounted")
    status, _, messages = command("resume", run, "--steps=50")
    assert status == 2
    assert f"Cannot read {path} (No such file" in messages


@pytest.mark.slow
def test_a_run_whose_extension_has_failed_predicts_as_before(run, colours):
    predict = "predict", run, colours / "val/red/0.png", "--devices=cpu"
    before = model_bytes(run)
    (run / "recipe.toml").write_text((run / "recipe.toml").read_text().replace("steps = 40", "steps = 50"))
    (run / "unfinished.txt").touch()
    status, (prediction,), messages = command(*predict)
    assert (status, prediction["label"]) == (0, "red")
    assert "not finished, so this is the model that it last ended with" in messages
    assert "is not finished" in command("calibrate", run)[2]
    assert model_bytes(run) == before


def test_calibration_is_refused_while_another_command_may_replace_the_model(run):
    with contextlib.closing(RunLock(run)):
        status, _, messages = command("calibrate", run)
    assert status == 2
    assert "in use by another abreast command" in messages


def test_an_operating_point_lasts_as_long_as_its_weights(lock):
    def temperature_after(weights, temperature):
        with write_model(lock.folder, temperature and OperatingPoint(temperature)) as partial:
            partial.write_bytes(weights)
        point = Path("run/operating-point.json")
        return json.loads(point.read_text())["temperature"] if point.exists() else None

    steps = (b"a", 2.0), (b"a", None), (b"a", 3.0), (b"b", 4.0), (b"c", None)
    assert [temperature_after(*step) for step in steps] == [2, 2, 2, 4, None]


def test_equal_weights_get_the_operating_point_of_their_latest_validation(lock):
    """When fine-tuning falls back to the head, it has validated that anew in full precision."""
    for point in (OperatingPoint(adjustments=(0.0, 1.0)), OperatingPoint(thresholds={"b": 0.4}), None):
        with write_model(lock.folder, point) as partial:
            partial.write_bytes(b"head")
        assert read_operating_point(Path("run"), ("a", "b")) == point


def test_damaged_later_checkpoints_do_not_push_out_a_new_one(lock):
    pruner = CheckpointPruner(lock.folder, "top1", 1, 2)
    for step in (90, 80, 1, 2, 3):
        with write_checkpoint(lock.folder, step) as (path, _):
            path.touch()
        if step < 80:
            pruner(Saved(step))
    assert checkpoint_steps("run") == [2, 3, 80, 90]
