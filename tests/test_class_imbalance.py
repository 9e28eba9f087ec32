"""Class imbalance, the splits that it needs, and the operating point."""

import json
import shutil
from collections import Counter
from pathlib import Path

import nets
import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from helpers import abreast, answer, events, notes, refusal, save_image, train, weights
from listing import Listing, rows_of
from sklearn.metrics import average_precision_score, f1_score, precision_score, recall_score

from abreast import InputError, Run, load
from abreast.config.outputs import Outputs
from abreast.data.class_balance import BalancedStream
from abreast.data.loader import Loader
from abreast.data.rng import samples_at
from abreast.data.survey import DataFacts
from abreast.runs.folder import open_run
from abreast.tasks.calibration import fit_scaling
from abreast.tasks.calibration_goal import Goal
from abreast.tasks.classify.logit_adjustment import adjusted_classes, fit_adjustments
from abreast.tasks.classify.task import Classify
from abreast.tasks.table import TASKS

SMALL = "--model nets:plain --image-size 8 --preset none --steps 150 --lr 0.02 --replicas 1"
SMALL += " --test-holdout 0.25 --holdout 0.4 --no-adjust-logits"


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """One part in twenty is faulty and slightly redder, by too little to outweigh the class prior."""
    folder, rng = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for number in range(1200):
        faulty = number % 20 == 0
        pixels = np.full((8, 8, 3), 100.0) + np.array([34 * faulty + rng.normal(0, 20), 0, 0])
        save_image(folder / ("faulty" if faulty else "good") / f"lot{number // 8}_{number}.png", pixels)
    return folder


@pytest.fixture(scope="module")
def balanced(parts, tmp_path_factory):
    return train(parts, tmp_path_factory.mktemp("balanced") / "run", SMALL)


def names(listing, side):
    return [Path(listing.dataset.index.name(row)) for row in getattr(listing.dataset, side).array]


@pytest.mark.slow
def test_with_no_flags_the_rare_class_is_found_where_plain_training_misses_it(parts, balanced):
    plain = train(parts, "plain", f"{SMALL} --balance none")
    assert plain["metrics"]["top1"] > balanced["metrics"]["top1"]
    assert balanced["metrics"]["recall/faulty"] > plain["metrics"]["recall/faulty"] + 0.4
    assert "always predicting 'good' is right for 95.0%" in notes(balanced["run"])
    assert open_run(Path(balanced["run"])).recipe.validation.metric == "pr_auc"
    abreast("report", balanced["run"], "--out", "page.html", "--devices", "cpu")
    assert "Always predicting good would be right for 95.0%" in Path("page.html").read_text()


@pytest.mark.slow
def test_metrics_match_scikit_learn_and_the_test_split_is_evaluated_only_at_the_end(parts, balanced):
    listing = Listing(parts, 0.4, test_holdout=0.25)
    outputs = {
        a["path"]: a for a in answer("predict", balanced["run"], parts, "--all-scores", "--devices", "cpu")
    }
    for split, metrics in (("val", balanced["metrics"]), ("test", balanced["test_metrics"])):
        true, predictions = zip(
            *((path.parent.name, outputs[str(path)]) for path in names(listing, split)), strict=True
        )
        given = [each["label"] for each in predictions]
        precisions = [
            average_precision_score(np.equal(true, c), [a["scores"][c] for a in predictions])
            for c in listing.classes
        ]
        expected = {
            "macro_f1": f1_score(true, given, average="macro"),
            "precision/faulty": precision_score(true, given, pos_label="faulty"),
            "recall/faulty": recall_score(true, given, pos_label="faulty"),
            "pr_auc": np.mean(precisions),
            "baseline_top1": 0.95,
            "baseline_macro_f1": f1_score(true, ["good"] * len(true), average="macro"),
        }
        assert {name: metrics[name] for name in expected} == pytest.approx(expected)
    assert {validated["images"] for validated in events(balanced["run"], "scored")} == {
        len(names(listing, "val"))
    }


def test_imbalanced_classes_are_split_exactly_and_the_splits_are_disjoint(parts):
    listing = Listing(parts, 0.2, test_holdout=0.25)
    splits = [names(listing, split) for split in ("train", "val", "test")]
    assert [Counter(path.parent.name for path in split)["faulty"] for split in splits] == [36, 9, 15]
    assert len({path for split in splits for path in split}) == sum(map(len, splits)) == 1200


def test_groups_in_file_names_stay_in_one_split(parts):
    listing = Listing(parts, 0.2, test_holdout=0.25, group_by=r"/^lot(\d+)_/")
    splits = [names(listing, split) for split in ("train", "val", "test")]
    lots = [{path.name.partition("_")[0] for path in split} for split in splits]
    assert sum(map(len, lots)) == len(set.union(*lots)) == 150
    assert [sum(path.parent.name == "faulty" for path in split) for split in splits] == [36, 9, 15]
    for pattern, cause in (
        ("/serial-/", "matches nothing in"),
        ("/(/", "no regular expression"),
        ("lot", "has none"),
    ):
        with pytest.raises(InputError, match=cause):
            Listing(parts, group_by=pattern)


def test_the_test_split_is_used_for_validation_only_as_a_last_resort(colours):
    shutil.copytree(colours / "train", "data/train")
    shutil.copytree(colours / "val", "data/test")
    assert (len(Listing("data").dataset.val.array), len(Listing("data").dataset.test.array)) == (21, 0)
    spared = Listing("data", 0.3)
    assert {path.parts[-3] for path in names(spared, "val")} == {"train"}
    assert [path.parts[-3] for path in names(spared, "test")] == ["test"] * 21
    assert len(Listing("data", val=str(colours / "val")).dataset.test.array) == 21
    assert len(Listing("data", val="data/test").dataset.test.array) == 0
    finished = train("data", "run", "--model nets:plain --image-size 8 --steps 2 --patience 2 --replicas 1")
    assert finished["test_metrics"]["images/red"] == 7
    assert events("run", "scored")[0]["images"] < 21


def test_missing_test_images_do_not_lose_the_trained_model(colours):
    rows = [f"{path},{label},{split}" for path, label, split in rows_of(colours)]
    Path("t.csv").write_text(
        "\n".join(["path,label,split", *rows, *(f"{n}.png,red,test" for n in range(50))])
    )
    finished = train("t.csv", "run", f"--image-root {colours} --model nets:plain --image-size 8 --steps 2")
    assert finished["test_metrics"] == {}
    assert "50 of 50 test images cannot be read" in notes("run")


def test_balanced_sampling_is_uniform_and_independent_of_the_caller():
    labels = np.repeat([0, 1, 3], [900, 90, 3])
    stream = BalancedStream(7, labels)
    samples, passes = stream.at(0, 10 * len(labels))
    pieces = [BalancedStream(7, labels).at(start, start + 331) for start in range(0, 10 * len(labels), 331)]
    assert np.array_equal(np.concatenate(pieces, axis=1), [samples, passes])
    assert np.bincount(labels[samples]) / len(samples) == pytest.approx(
        np.array([900, 900, 0, 150]) / 1950, abs=0.002
    )
    assert all(np.ptp(np.bincount(samples, minlength=len(labels))[labels == c]) <= 1 for c in (0, 1, 3))
    # So each time that an image comes again, it is augmented anew.
    assert len(set(zip(samples, passes, strict=True))) == len(samples)


@pytest.mark.slow
def test_balanced_sampling_finds_the_right_precomputed_features(parts):
    flags = "--model smallnet --image-size 16 --freeze backbone --preset none --steps 40 --optimizer sgd"
    for run, views in (("kept", 1), ("fresh", 0)):
        train(parts, run, f"{flags} --views {views} --replicas 1 --precision fp32")
    torch.testing.assert_close(weights("kept"), weights("fresh"))


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.slow
def test_the_weighted_loss_matches_torch_over_the_whole_batch_on_any_replicas(parts, replicas):
    flags = (
        "--model nets:plain --image-size 8 --mean 0 --std 1 --balance weights --label-smoothing 0 --steps 6"
    )
    flags += " --batch-size 23 --slice-size 5 --optimizer sgd --lr 0.1 --weight-decay 0 --schedule constant"
    train(parts, "run", f"{flags} --precision fp64 --replicas {replicas}")
    recipe, dataset = open_run(Path("run")).recipe, Listing(parts).dataset
    loader = Loader(dataset, recipe, None, print)
    torch.manual_seed(recipe.seed)
    model = nets.plain(2).double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for step in range(6):
        pixels, targets, _ = loader.training_batch(*samples_at(0, 960, 23 * step, 23 * step + 23))
        optimizer.zero_grad()
        logits = model(pixels.permute(0, 3, 1, 2).double() / 255)
        F.cross_entropy(logits, targets, torch.tensor([19.0, 1.0]).double()).backward()
        optimizer.step()
    torch.testing.assert_close(weights("run"), model.state_dict(), atol=1e-9, rtol=1e-9)


def test_logit_adjustment_finds_rare_classes_that_the_scores_rank_well_but_never_pick():
    rng, counts = np.random.default_rng(0), np.array([2000, 40, 100, 0])

    def validation_set():
        true = np.repeat(np.arange(4), counts)
        logits = rng.normal(0, 1, (len(true), 4)) + 4 * np.eye(4)[true] + [5, 0, 1, 0]
        return torch.from_numpy(logits).softmax(1).numpy(), true

    adjustments = fit_adjustments(*validation_set(), counts)
    scores, true = validation_set()
    before, after = (
        recall_score(true, classes, labels=[0, 1, 2], average=None)
        for classes in (scores.argmax(1), adjusted_classes(scores, adjustments))
    )
    assert before[1] < 0.4
    assert after.min() > 0.8
    assert adjustments[0] == adjustments[3] == 0


@pytest.mark.slow
def test_adjusted_logits_are_the_default_and_hold_in_eval_calibration_and_export(parts):
    dataset = Listing(parts).dataset
    assert TASKS["classify"].with_data_defaults({}, dataset, DataFacts(960, 240, 8), print)["adjust_logits"]
    result = train(parts, "run", f"{SMALL} --balance none --adjust-logits")
    assert events("run", "scored")[-1]["metrics"]["recall/faulty"] + 0.3 < result["metrics"]["recall/faulty"]
    assert "their figures are optimistic" in notes("run")
    assert answer("eval", "run", "--test")["metrics"] == pytest.approx(result["test_metrics"])
    assert answer("calibrate", "run")["after"]["recall/faulty"] == result["metrics"]["recall/faulty"]

    predictions, model = answer("predict", "run", parts / "faulty"), load("run")
    abreast("export", "run")
    images = torch.stack([model.preprocess(each["path"]) for each in predictions]).numpy()
    *_, labels = onnxruntime.InferenceSession("run/model.onnx").run(None, {"images": images})
    assert [model.classes[index] for index in labels] == [each["label"] for each in predictions]
    assert np.mean(labels == 0) > 0.3


def test_calibration_recovers_a_known_temperature_and_offset():
    generator = torch.Generator().manual_seed(0)
    calibrated = 2 * torch.randn(20_000, 3, generator=generator, dtype=torch.float64)
    marks = F.one_hot(torch.multinomial(calibrated.softmax(1), 1, generator=generator)[:, 0])
    point = fit_scaling(3 * (calibrated - torch.tensor([1.0, 0.0, -1.0])), marks, Classify.calibration_loss)
    assert (point.temperature, *point.offsets) == pytest.approx((3, 1, 0, -1), abs=0.08)


@pytest.mark.slow
def test_a_recall_threshold_is_applied_by_eval_predict_and_export(parts, balanced):
    shutil.copytree(balanced["run"], "run")
    plain = answer("calibrate", "run", "--devices", "cpu")
    assert plain["after"]["calibration_error"] < plain["before"]["calibration_error"] / 2
    assert plain["after"]["top1"] == balanced["metrics"]["top1"]

    aimed = answer("calibrate", "run", "--recall", "0.94", "--devices", "cpu")
    assert aimed["before"]["recall/faulty"] < 0.94 <= aimed["after"]["recall/faulty"]
    assert (
        answer("eval", "run", "--devices", "cpu")["metrics"]["recall/faulty"]
        == aimed["after"]["recall/faulty"]
    )
    predictions = answer("predict", "run", parts / "faulty", "--all-scores", "--devices", "cpu")
    threshold = aimed["point"]["thresholds"]["faulty"]
    assert [a["label"] == "faulty" for a in predictions] == [
        a["scores"]["faulty"] >= threshold for a in predictions
    ]

    abreast("export", "run")
    model = load("run")
    images = torch.stack([model.preprocess(each["path"]) for each in predictions]).numpy()
    _, scores, labels = onnxruntime.InferenceSession("run/model.onnx").run(None, {"images": images})
    assert [model.classes[index] for index in labels] == [each["label"] for each in predictions]
    np.testing.assert_allclose(scores[:, 0], [each["scores"]["faulty"] for each in predictions], atol=1e-5)
    assert json.loads(Path("run/model.onnx.json").read_text())["operating_point"] == aimed["point"]

    # It was fitted to weights that have since been replaced.
    longer = answer("resume", "run", "--steps", 160, "--devices", "cpu", "--no-tune")
    assert open_run(Path("run")).outputs == Outputs(("faulty", "good"))
    assert longer["metrics"]["recall/faulty"] < 0.94


@pytest.mark.slow
def test_a_precision_goal_is_not_mistaken_for_a_number_format(balanced):
    shutil.copytree(balanced["run"], "run")
    after = answer("calibrate", "run", "--precision", "0.5", "--devices", "cpu")["after"]
    assert after["precision/faulty"] >= 0.5
    assert list(json.loads(Path("run/operating-point.json").read_text())["thresholds"]) == ["faulty"]
    assert Run("run", quiet=True).calibrate(precision=0.5, devices="cpu") == after


@pytest.mark.slow
def test_a_goal_that_cannot_be_met_is_refused_and_changes_nothing(balanced):
    assert "Did you mean faulty?" in refusal("calibrate", balanced["run"], "--recall", "fault=0.9")
    assert "only one can have a threshold" in refusal(
        "calibrate", balanced["run"], "--recall", "faulty=0.9,good=0.9"
    )
    assert "a share such as 0.95" in refusal("calibrate", balanced["run"], "--recall", "95")
    with pytest.raises(InputError, match="both the recall and the precision"):
        Goal({"": 0.9}, {"a": 0.9}).by_class("ab", "a")
    assert open_run(Path(balanced["run"])).outputs.point is None


@pytest.mark.gpu
def test_a_cuda_graph_uses_each_steps_loss_weights(parts):
    flags = "--model nets:plain --image-size 8 --balance weights --steps 8 --optimizer sgd --precision fp32"
    flags += " --batch-size 24 --slice-size 6 --replicas 1"
    train(parts, "cpu", flags)
    train(parts, "gpu", f"{flags} --devices cuda --graphs")
    torch.testing.assert_close(weights("gpu"), weights("cpu"), atol=1e-3, rtol=1e-3)
