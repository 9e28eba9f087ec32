"""A user's optimizer, scheduler, loss and callbacks, against plain PyTorch loops."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import events, notes, weights
from PIL import Image
from recipes import recipe
from test_fault_tolerance import copy_at_step
from test_python_api import FLAT, PLAIN, as_inputs, forked_replicas, patches  # noqa: F401
from torch import nn
from torch.optim import lr_scheduler

import abreast
from abreast.config.plan import Plan, RankAssignment
from abreast.data.rng import samples_at
from abreast.distributed.group import ProcessGroup
from abreast.distributed.params import ReplicatedParams
from abreast.engine.backend import Backend
from abreast.engine.context import ReplicaContext
from abreast.engine.prepared_model import PreparedModel
from abreast.engine.step import TrainStep
from abreast.models import trained_loss
from abreast.models.weights import host_copy
from abreast.optim import user_optimizer, user_scheduler
from abreast.optim.optimizers import Optimizer, ParamView
from abreast.runs.ledger import PhaseTimer
from abreast.tasks.classify.task import Classify

STEPS = 10
DATA, VAL = patches(30, 0), patches(9, 1)


def distilling(outputs=3):
    """A model with a teacher that never gets a gradient, and an expert that only some steps use."""

    class Distilling(nn.Module):
        def __init__(self):
            super().__init__()
            self.teacher, self.expert, self.student = (nn.Linear(192, outputs) for _ in range(3))
            self.gate = nn.Parameter(torch.zeros(outputs))  # at first, `gated` has a gradient of zeros
            self.gated = nn.Linear(192, outputs)

        def forward(self, images):
            flat = images.flatten(1)
            result = self.student(flat) + self.teacher(flat).detach() + self.gate * self.gated(flat)
            chosen = (flat[:, :1] > 0.92).to(flat.dtype)
            return result + chosen * self.expert(flat) if not self.training or chosen.any() else result

    torch.manual_seed(0)
    return Distilling().double()


def arcface():
    class ArcFace(nn.Module):
        def __init__(self):
            super().__init__()
            self.centres = nn.Parameter(torch.randn(3, 5, generator=torch.Generator().manual_seed(0)))

        def get_logits(self, embeddings):
            return 8 * F.normalize(embeddings) @ F.normalize(self.centres).T

        def forward(self, embeddings, labels):
            angles = (self.get_logits(embeddings) / 8).clamp(-0.999, 0.999).acos()
            return F.cross_entropy(8 * (angles + 0.3 * F.one_hot(labels, 3)).cos(), labels)

    return ArcFace().double()


def batch_at(step, size=4):
    rows, _ = samples_at(0, 30, size * step, size * step + size)
    return inputs_of(DATA.pixels[rows]), torch.from_numpy(DATA.labels[rows])


def inputs_of(pixels):
    return as_inputs(pixels.astype(np.float64))


def decaying_matrices(kind, parameters, **options):
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in parameters]
    return kind(groups, **options)


def plain_loop(model, optimizer, scheduler=None, loss_fn=F.cross_entropy):
    """Returns the learning rates. A ReduceLROnPlateau follows the validation loss of every second step."""
    rates, expert_steps = [], 0
    for step in range(STEPS):
        inputs, labels = batch_at(step)
        optimizer.zero_grad()
        loss_fn(model(inputs), labels).backward()
        optimizer.step()
        rates.append(optimizer.param_groups[0]["lr"])
        expert_steps += model.expert.weight.grad is not None
        if not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau | None):
            scheduler.step()
        elif scheduler and step % 2:
            scheduler.step(loss_fn(model(inputs_of(VAL.pixels)), torch.from_numpy(VAL.labels)).item())
    assert 1 < expert_steps < STEPS - 1
    return rates


@contextlib.contextmanager
def train_step_of(module, settings, functions):
    """Yields a `TrainStep` in this process. The recipe's references to `mine.py` are to the `functions`."""
    plan = Plan(
        assignments=(RankAssignment("cpu"),),
        threads=1,
        loader_threads=0,
        precision="fp64",
        layout="contiguous",
        exchange="none",
        spare_bytes=0,
    )
    group = mock.MagicMock(ProcessGroup, rank=0, heartbeat=mock.MagicMock())
    backend = Backend(torch.device("cpu"), plan, settings)
    context = ReplicaContext(plan, group, backend, contextlib.nullcontext(), print)
    model = PreparedModel(module, None, module, ReplicatedParams(module, group), settings.image)
    task, timer = Classify(settings, mock.MagicMock()), PhaseTimer(backend.mark, 0, lambda _: None)
    with (
        mock.patch.object(user_optimizer, "find_function", functions.get),
        mock.patch.object(user_scheduler, "find_function", functions.get),
    ):
        yield TrainStep(context, settings, model, task, timer)


def engine_loop(
    functions=None, *, make_model=distilling, restart_every=STEPS, flags_on_device=False, **given
):
    """Trains in slices of 2, and restarts from the saved state now and then. Returns weights and rates."""
    functions = functions or {}
    given |= {key: f"mine.py:{key}" for key in functions}
    settings = recipe(batch_size=4, slice_size=2, steps=STEPS, label_smoothing=0.0, **FLAT | given)
    saved, rates = None, []
    for first in range(0, STEPS, restart_every):
        model = make_model()
        with train_step_of(model, settings, {given[key]: f for key, f in functions.items()}) as train_step:
            for name, tensor in train_step.state().items() if saved else ():
                tensor.detach().copy_(saved[name])
            train_step.start(first)
            train_step._optimizer._reads_flags_on_device = flags_on_device
            for step in range(first, min(STEPS, first + restart_every)):
                slices = zip(*(part.split(2) for part in batch_at(step)), strict=True)
                train_step.run(step, (2,), [0, 1], model, slices)
                rates.append(train_step.lr)
            saved = host_copy(train_step.state())
    return model.state_dict(), rates


def assert_same(found, model):
    """In fp64 only the order of sums differs. One step of weight decay would be off by 1e-4."""
    torch.testing.assert_close(dict(found), dict(model.state_dict()), atol=1e-9, rtol=1e-9)


BUILT_IN = {
    "sgd": lambda ps: decaying_matrices(torch.optim.SGD, ps, lr=0.01, momentum=0.9),
    "adamw": lambda ps: decaying_matrices(torch.optim.AdamW, ps, lr=0.01),
    "rmsprop": lambda ps: decaying_matrices(
        torch.optim.RMSprop, ps, lr=0.01, alpha=0.9, eps=1e-3, momentum=0.9
    ),
}


@pytest.mark.parametrize(
    ("name", "flags_on_device"),
    [("sgd", False), ("sgd", True), ("adamw", False), ("adamw", True), ("rmsprop", False)],
)
def test_a_parameter_without_a_gradient_rests_as_in_torch(name, flags_on_device):
    """With `flags_on_device` the optimizer takes its path for a GPU, whose kernels the CPU has too."""
    model = distilling()
    plain_loop(model, BUILT_IN[name](model.parameters()))
    found, _ = engine_loop(
        optimizer=name, lr=0.01, weight_decay=0.1, restart_every=3, flags_on_device=flags_on_device
    )
    assert_same(found, model)
    assert found["teacher.weight"].equal(distilling().teacher.weight)


@pytest.mark.gpu
def test_leaving_out_a_parameter_does_not_make_the_host_wait_for_the_gpu():
    views = [
        ParamView(
            *(torch.ones(4, device="cuda") for _ in "wg"),
            [torch.zeros(4, device="cuda") for _ in "ab"],
            True,
            n,
        )
        for n in range(3)
    ]
    optimizer = Optimizer(views, recipe(), [0] * 3)
    optimizer.set_lr(0.1)
    skip, has_gradient = torch.tensor(False).cuda(), torch.tensor([1.0, 0.0, 2.0]).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step(skip, has_gradient, doubtful={1, 2})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [bool((view.weights == 1).all()) for view in views] == [False, True, False]


def nadam(model):
    others = [p for name, p in model.named_parameters() if not name.startswith("student")]
    groups = [{"params": model.student.parameters(), "lr": 0.002}, {"params": others}]
    return torch.optim.NAdam(groups, lr=0.01, weight_decay=0.1)


@pytest.mark.parametrize("restart_every", [1, STEPS])
def test_a_users_optimizer_skips_them_too_and_its_true_rate_is_reported(restart_every):
    model = distilling()
    optimizer = nadam(model)
    for group in optimizer.param_groups:
        group["lr"] *= 0.5
    rates = plain_loop(model, optimizer)
    found, reported = engine_loop({"optimizer": nadam}, lr=0.5, restart_every=restart_every)
    assert_same(found, model)
    assert reported == rates == [0.001] * STEPS


@pytest.mark.parametrize("restart_every", [3, STEPS])
def test_an_optimizers_hook_moves_a_frozen_teacher_once_a_step(restart_every):
    def with_moving_teacher(model):
        def follow_student(*_):
            model.teacher.weight.data.lerp_(model.student.weight.data, 0.1)

        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        optimizer.register_step_post_hook(follow_student)
        return optimizer

    def with_frozen_teacher():
        (model := distilling()).teacher.requires_grad_(False)
        return model

    plain_loop(model := with_frozen_teacher(), with_moving_teacher(model))
    found, _ = engine_loop(
        {"optimizer": with_moving_teacher}, make_model=with_frozen_teacher, restart_every=restart_every
    )
    assert_same(found, model)


def test_a_teacher_inside_a_loss_stays_in_eval_mode():
    (loss := arcface()).teacher = nn.BatchNorm1d(5).eval()
    with mock.patch.multiple(trained_loss, find_function=lambda _: loss, is_available=bool):
        copy = trained_loss.trained_loss.__wrapped__("mine.py:loss")
    assert (copy.training, copy.teacher.training) == (True, False)


class DecayingMomentum(lr_scheduler.LRScheduler):
    """It reads a hyperparameter when it is made, and so must be made before that is restored."""

    def __init__(self, optimizer, steps):
        self.first = optimizer.param_groups[0]["momentum"]
        super().__init__(optimizer)

    def get_lr(self):
        for group in self.optimizer.param_groups:
            group["momentum"] = self.first * 0.9**self.last_epoch
        return self.base_lrs


SCHEDULERS = {
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=steps),
    "sequential": lambda optimizer, steps: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LambdaLR(optimizer, lambda n: n / 3), lr_scheduler.MultiStepLR(optimizer, [2, 4])],
        [3],
    ),
    "momentum": DecayingMomentum,
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("is_own", [False, True])
def test_a_scheduler_trains_and_resumes_as_in_a_plain_loop(name, is_own):
    model = distilling()
    optimizer = BUILT_IN["sgd"](model.parameters())
    rates = plain_loop(model, optimizer, SCHEDULERS[name](optimizer, STEPS))
    functions, given = {"scheduler": SCHEDULERS[name]}, {"optimizer": "sgd", "lr": 0.01, "weight_decay": 0.1}
    if is_own:
        functions["optimizer"], given = lambda model: BUILT_IN["sgd"](model.parameters()), {}
    found, reported = engine_loop(functions, restart_every=4, **given)
    assert_same(found, model)
    assert reported == rates


@pytest.mark.parametrize(
    ("functions", "given", "cause"),
    [
        ({"scheduler": lambda optimizer, steps: None}, {}, "must return one of torch's schedulers"),
        ({"scheduler": lambda optimizer: None}, {}, "takes 1 positional argument"),
        ({"scheduler": lambda *_: lr_scheduler.StepLR(nadam(distilling()), 1)}, {}, "that it is given"),
        ({"scheduler": lambda o, _: lr_scheduler.OneCycleLR(o, 0.1, total_steps=4)}, {}, "Tried to step 5"),
        (
            {"scheduler": lambda o, _: lr_scheduler.ReduceLROnPlateau(o, "max")},
            {"metric": "val_loss"},
            "a lower val_loss is better",
        ),
        ({"optimizer": lambda model: ([nadam(model)], [])}, {}, "A scheduler is given on its own"),
    ],
)
def test_a_wrong_scheduler_is_refused_with_the_cause(functions, given, cause):
    with pytest.raises(abreast.InputError, match=cause):
        engine_loop(functions, **given)


@pytest.mark.parametrize("kind", [lr_scheduler.ReduceLROnPlateau, lr_scheduler.ConstantLR, None])
def test_a_scheduler_inside_the_optimizers_function_gets_a_warning(kind):
    def make(model):
        optimizer = nadam(model)
        if kind:
            kind(optimizer)
        return optimizer

    with train_step_of(distilling(), recipe(optimizer="mine.py:make"), {"mine.py:make": make}) as train_step:
        said = list(train_step.user_optimizer.notes())
    assert ["never stepped" in note.text for note in said if note.is_warning] == [True] * bool(kind)
    assert "warm-up and the cosine schedule" in said[0].text


def test_parameters_that_a_loss_function_hides_are_found():
    hidden = arcface()
    settings = recipe(batch_size=4, slice_size=4, loss="mine.py:loss")
    model = distilling(5)
    with train_step_of(model, settings, {}) as train_step:
        train_step.task.loss = lambda forward, inputs, labels: hidden(forward(inputs), labels)
        train_step.start()
        train_step.run(0, (1,), [0], model, iter([batch_at(0)]))
    assert train_step.outside_parameters == {hidden.centres}


# Real runs

SMALL = PLAIN | {"batch_size": 4, "slice_size": 2, "steps": STEPS, "precision": "fp64", "log_every": 1}


def plateau(optimizer, steps):
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)


@pytest.mark.slow
def test_arcface_and_a_plateau_scheduler_agree_with_a_plain_loop_and_resume_on_other_replicas(capfd):
    model, loss = distilling(5), arcface()
    objects = {"data": DATA, "val": VAL, "model": distilling(5).float(), "loss": arcface().float()}
    objects |= {"optimizer": nadam, "scheduler": plateau}
    settings = SMALL | {"lr": 0.5, "eval_every": 2, "save_every": 1, "keep": STEPS, "label_smoothing": 0.1}
    run = abreast.train(**objects, **settings, replicas=2)

    optimizer = nadam(model)
    optimizer.add_param_group({"params": loss.parameters()})
    for group in optimizer.param_groups:
        group["lr"] *= 0.5
    rates = plain_loop(model, optimizer, plateau(optimizer, STEPS), loss)
    assert [event["lr"] for event in events(run, "stepped")] == rates
    assert rates[-1] < rates[0]
    trained = weights(run)
    torch.testing.assert_close(trained.pop("_trained_loss.centres"), loss.centres, atol=1e-9, rtol=1e-9)
    assert_same(trained, model)
    embeddings, labels = model(inputs_of(VAL.pixels)), torch.from_numpy(VAL.labels)
    assert run.metrics["val_loss"] == pytest.approx(loss(embeddings, labels).item())
    assert run.metrics["top1"] == pytest.approx((loss.get_logits(embeddings).argmax(1) == labels).sum() / 9)

    shown = capfd.readouterr().err
    assert "WARNING lr=0.5 multiplies your optimizer's learning rate of 0.002 and 0.01" in shown
    assert "which makes it 0.001 and 0.005" in shown
    assert "--label-smoothing has no effect, because the loss is your own" in shown
    assert "after each validation, with val_loss" in shown
    assert "Your loss has parameters, which are trained" in shown
    assert "rates of its own" not in shown
    assert "such as teacher.weight, had no gradient" in shown

    resumed = abreast.resume(copy_at_step(run, "copy", 5), **objects, replicas=1, devices="cpu", tune=False)
    assert events(resumed, "started")[-1]["step"] == 5
    torch.testing.assert_close(weights(resumed), weights(run), atol=1e-9, rtol=1e-9)

    torch.testing.assert_close(abreast.load(run).double().state_dict(), trained, atol=1e-6, rtol=1e-6)
    scores = loss.get_logits(embeddings).softmax(1).detach().float()
    Image.fromarray(VAL.pixels[0]).save("first.png")
    assert run.predict("first.png", devices="cpu")[0]["score"] == pytest.approx(scores[0].max().item(), 1e-4)
    exported = torch.export.load(run.export("model.pt2")).module()
    torch.testing.assert_close(exported(as_inputs(VAL.pixels)).softmax(1), scores, atol=1e-5, rtol=1e-4)
    with pytest.raises(abreast.InputError, match="loss was given from Python"):
        abreast.Run(run.path, model=objects["model"]).predict("first.png", devices="cpu")


@pytest.mark.parametrize(
    "plan",
    [
        {"replicas": 3, "exchange": "host"},  # one of which has no slice
        pytest.param({"replicas": 1, "devices": "cuda"}, marks=pytest.mark.gpu),
        pytest.param({"replicas": 2, "devices": "cuda"}, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_replicas_that_use_different_parameters_agree_with_a_plain_loop(plan):
    model = distilling()
    settings = SMALL | {"lr": 0.01, "weight_decay": 0.1, "label_smoothing": 0} | plan
    run = abreast.train(
        DATA, val=VAL, model=distilling().float(), scheduler=SCHEDULERS["one cycle"], **settings
    )
    optimizer = BUILT_IN["adamw"](model.parameters())
    plain_loop(model, optimizer, SCHEDULERS["one cycle"](optimizer, STEPS))
    assert_same(weights(run), model)
    assert "Your scheduler has learning rates of its own" in notes(run)


@pytest.mark.slow
def test_a_callback_ends_the_run_and_the_best_model_has_the_lowest_validation_loss(capfd):
    def enough(event):
        if isinstance(event, abreast.Scored) and event.step >= 20:
            raise abreast.StopTraining

    settings = (
        PLAIN | FLAT | {"steps": 10**6, "eval_every": 5, "lr": 1, "metric": "val_loss", "patience": 10**5}
    )
    run = abreast.train(
        DATA, val=VAL, model=distilling().float(), callbacks=[lambda _: True, enough], replicas=2, **settings
    )
    assert 20 <= run.result.steps < 10**6
    assert f"A callback has stopped training after {run.result.steps:,} of" in notes(run)
    losses = [event["metrics"]["val_loss"] for event in events(run, "scored")]
    assert run.metrics["val_loss"] == min(losses) < max(losses)
    assert capfd.readouterr().err.count("What a callback returns has no effect") == 1
