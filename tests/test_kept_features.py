"""Features kept between runs: what reuses them, what must not, and that a damaged cache costs only speed."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import nets
import numpy as np
import pytest
import torch
from helpers import answer, notes, train, weights
from recipes import recipe
from safetensors.torch import save_file
from torch import nn

from abreast.config.plan import Plan, RankAssignment
from abreast.data.feature_store import FeatureStore, store_path, stored_bytes
from abreast.data.loader import Batch
from abreast.engine.backend import Backend
from abreast.engine.context import ReplicaContext
from abreast.engine.features import FrozenFeatures, features_of_rows
from abreast.engine.prepared_model import PreparedModel
from abreast.models.freeze import split_off_backbone
from abreast.models.inspection import example_images

MB = 2**20
PIXELS = torch.randint(256, (6, 8, 8, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def empty_store():
    store_path().unlink(missing_ok=True)


def entries(numbers):
    return {b"%d" % number: np.random.default_rng(number).bytes(2000) for number in numbers}


def holds(store, wanted):
    """Returns which entries the store has, and fails if one is wrong."""
    found = store.get(list(wanted))
    assert all(content in (None, right) for content, right in zip(found, wanted.values(), strict=True))
    return np.array([content is not None for content in found])


def test_writers_at_the_same_time_lose_nothing():
    def write(first):
        store = FeatureStore(64 * MB, pytest.fail)
        for start in range(first, first + 100, 5):
            store.put(entries(range(start, start + 5)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(0, 200, 50)))
    assert holds(FeatureStore(64 * MB, pytest.fail), entries(range(250))).all()


@pytest.mark.parametrize("damage", ["truncated", "emptied", "header", "content", "cleared"])
@pytest.mark.parametrize("is_during_run", [False, True])
def test_a_damaged_store_gives_nothing_wrong_and_is_filled_again(damage, is_during_run):
    store, wanted = FeatureStore(64 * MB, pytest.fail), entries(range(100))
    store.put(wanted)
    content = store_path().read_bytes()
    damaged = {
        "truncated": content[: len(content) // 2],
        "emptied": b"",
        "header": b"x" * 100 + content[100:],
        "content": content.replace(wanted[b"7"][:8], bytes(8)),
    }
    if damage == "cleared":
        shutil.rmtree(store_path().parent)
    else:
        store_path().write_bytes(damaged[damage])
    store = store if is_during_run else FeatureStore(64 * MB, pytest.fail)
    assert not holds(store, wanted).all()
    store.put(wanted)
    assert holds(store, wanted).all()


def test_a_full_store_says_so_once_and_the_next_run_evicts_the_oldest():
    said = []
    store = FeatureStore(MB, said.append)
    for start in range(0, 600, 10):
        store.put(entries(range(start, start + 10)))
    kept = holds(store, entries(range(600))).sum()
    assert stored_bytes() <= MB
    assert len(said) == 1
    assert "--cache-size" in said[0]
    store = FeatureStore(MB, pytest.fail)
    store.put(entries(range(600, 650)))
    assert holds(store, entries([0, kept - 1, 649])).tolist() == [False, True, True]
    FeatureStore(MB // 4, pytest.fail)
    assert stored_bytes() <= MB // 4


def test_a_store_that_cannot_be_written_is_still_read():
    FeatureStore(MB, pytest.fail).put(entries([0]))
    with store_path().open("r+b") as file:  # unlike its mode, this makes it read-only for root too
        os.pwrite(file.fileno(), b"\3", 18)
    said = []
    store = FeatureStore(MB, said.append)
    store.put(entries([1]))
    store.put(entries([2]))
    assert holds(store, entries(range(3))).tolist() == [True, False, False]
    assert len(said) == 1
    assert "readonly" in said[0]


def test_a_cache_that_cannot_be_made_is_noted(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ABREAST_CACHE", str(tmp_path / "file"))
    said = []
    store = FeatureStore(MB, said.append)
    assert store.set_default(b"key", b"content") == b"content"
    assert len(said) == 1
    assert "ABREAST_CACHE" in said[0]


def prepared(classes=3, seed=0, activation=nn.ReLU, precision="fp32", **settings):
    """Returns the arguments of `FrozenFeatures`, for a small model on one replica."""
    torch.manual_seed(seed)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), activation(), nn.Flatten(), nn.Linear(144, classes)).eval()
    backbone = split_off_backbone(module, example_images((8, 8), 3))
    made = recipe(image_size=(8, 8), batch_size=4, slice_size=4, **settings)
    plan = Plan(
        assignments=(RankAssignment("cpu"),),
        threads=1,
        loader_threads=0,
        precision=precision,
        layout="contiguous",
        exchange="none",
        spare_bytes=MB,
        feature_store_bytes=MB,
    )
    heartbeat = SimpleNamespace(enter_phase=lambda _: None)
    group = SimpleNamespace(rank=0, is_local_rank0=True, heartbeat=heartbeat, all_reduce=lambda _: None)
    backend = Backend(torch.device("cpu"), plan, made)
    context = ReplicaContext(plan, group, backend, torch.no_grad(), pytest.fail)
    return context, made, PreparedModel(module, backbone, backbone.head_of(module), None, made.image)


@pytest.mark.parametrize(
    ("change", "computed"),
    [
        ({}, 2),
        ({"classes": 7}, 2),
        ({"seed": 1}, 5),
        ({"activation": nn.Tanh}, 5),
        ({"precision": "bf16"}, 5),
        ({"mean": (0.1, 0.2, 0.3)}, 5),
    ],
)
def test_only_the_same_backbone_and_input_reuse_features(change, computed):
    FrozenFeatures(*prepared())(Batch(PIXELS[:4], None, None))
    context, _, model = arguments = prepared(**change)
    frozen, pixels = FrozenFeatures(*arguments), PIXELS[[4, 2, 0, 5, 1]]
    with context.backend.autocast():
        expected = model.backbone(context.backend.normalise(pixels)).float()
    torch.testing.assert_close(frozen(Batch(pixels, None, None)), expected)
    assert frozen.computed == computed
    first = FrozenFeatures(*prepared())
    first(Batch(PIXELS[:4], None, None))
    assert first.computed == 0


def test_features_of_rows_keep_their_order_and_leave_out_unreadable_images():
    def evaluation_batch(rows):
        readable = rows[rows != 3]
        return Batch(PIXELS[readable], torch.zeros(len(readable)), readable)

    context, _, model = arguments = prepared()
    context.group.all_gather = lambda values: [values]
    loader = SimpleNamespace(evaluation_batch=evaluation_batch)
    rows, features, skipped = features_of_rows(*arguments, loader, np.array([5, 3, 0, 5, 1, 2]))
    assert (rows.tolist(), skipped) == ([5, 0, 5, 1, 2], 0)
    torch.testing.assert_close(features, model.backbone(context.backend.normalise(PIXELS[rows])))


@pytest.mark.slow
def test_another_split_and_seed_train_on_kept_features_to_the_same_head(colours):
    torch.manual_seed(0)
    save_file(nets.normed(3).state_dict(), "start.safetensors")
    flags = "--model nets:normed --init start.safetensors --freeze backbone --image-size 16 --steps 12"
    other = f"{flags} --slice-size 5 --holdout 0.4 --seed 1"
    first = train(colours / "train", "first", f"{flags} --replicas 1")
    kept = train(colours / "train", "kept", f"{other} --replicas 2")
    fresh = train(colours / "train", "fresh", f"{other} --replicas 1 --cache-size 0")
    speeds = [run["backbone_images_per_second"] > 0 for run in (first, kept, fresh)]
    assert speeds == [True, False, True]
    torch.testing.assert_close(weights("kept"), weights("fresh"))
    assert kept["metrics"]["val_loss"] == pytest.approx(fresh["metrics"]["val_loss"], rel=1e-4)
    assert "come from the cache" in notes("kept")
    assert answer("why", "kept")["verdict"]
