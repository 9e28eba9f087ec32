"""Wrong labels and near-duplicates: the out-of-fold heads, `eval --suspects`, and the report's section."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import abreast, answer, refusal, save_image, train
from PIL import Image
from test_python_api import forked_replicas  # noqa: F401

from abreast import Run
from abreast.config.plan import PlanOverrides
from abreast.launcher import report
from abreast.launcher.label_check import has_own_features, why_not_checked
from abreast.runs.folder import open_run
from abreast.tasks import out_of_fold
from abreast.tasks.out_of_fold import (
    FOLDS,
    ClassHead,
    Matches,
    Projection,
    TagHead,
    assign_folds,
    judge_out_of_fold,
    near_duplicates,
)
from abreast.tasks.review import Missing


def idle():
    pass


def clusters(sizes, width=64):
    """Features around a centre for each class, and the classes."""
    generator = torch.Generator().manual_seed(0)
    classes = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    centres = 0.8 * torch.randn(len(sizes), width, generator=generator)
    return centres[classes] + torch.randn(len(classes), width, generator=generator), classes


def judged(head, features, targets):
    """Returns each image's score and likely target."""
    projection = Projection(features)
    copies = near_duplicates(projection.for_matching(features), None, idle)
    folds = assign_folds(np.arange(len(targets)), targets.numpy().reshape(len(targets), -1)[:, 0], copies)
    scores, likely = torch.full((len(targets),), -1.0).double(), targets.clone()
    for block in judge_out_of_fold(head, projection.for_head(features), targets, folds, idle):
        scores[block.positions], likely[block.positions] = block.scores, block.likely
    return scores, likely


def suspects(scores):
    return (scores > 0.5).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("block_values", [2**24, 900])
def test_flipped_labels_are_the_suspects_and_their_true_class_is_likely(block_values, monkeypatch):
    monkeypatch.setattr(out_of_fold, "_BLOCK_VALUES", block_values)
    features, true = clusters([100] * 5)
    labels = true.clone()
    labels[::50] = (labels[::50] + 1) % 5
    scores, likely = judged(ClassHead("abcde"), features, labels)
    assert suspects(scores) == list(range(0, 500, 50))
    assert likely.tolist() == true.tolist()


def test_copies_of_a_mislabelled_image_do_not_vouch_for_each_other(monkeypatch):
    features, labels = clusters([100, 100], width=200)
    features, labels = (
        torch.cat([features, features[:1].expand(20, -1)]),
        torch.cat([labels, torch.ones(20).long()]),
    )
    labels[0] = 1
    assert suspects(judged(ClassHead("ab"), features, labels)[0]) == [0, *range(200, 220)]
    monkeypatch.setattr(out_of_fold, "MIN_SIMILARITY", 2)
    assert not suspects(judged(ClassHead("ab"), features, labels)[0])


def test_a_rare_class_is_not_doubted_and_a_tiny_one_is_not_checked():
    features, labels = clusters([400, 400, 12, 2, 1])
    scores, _ = judged(ClassHead("abcde"), features, labels)
    assert not suspects(scores)
    assert scores.isnan().tolist() == (labels >= 3).tolist()


def test_missing_and_false_tags_are_found_and_unknown_ones_left_alone():
    generator = torch.Generator().manual_seed(0)
    true = (torch.rand(400, 3, generator=generator) < 0.3).to(torch.int8)
    features = 1.5 * true.float() @ torch.randn(3, 64, generator=generator) + torch.randn(
        400, 64, generator=generator
    )
    tags = true.clone()
    tags[:10, 1] ^= 1
    tags[10:50, 2] = -1
    scores, likely = judged(TagHead("abc"), features, tags)
    assert suspects(scores) == list(range(10))
    assert likely[:10].tolist() == true[:10].tolist()
    assert likely[10:].tolist() == tags[10:].tolist()
    assert TagHead("abc").label(torch.tensor([1, -1, 1])) == ["a", "c"]


def test_wide_features_give_the_same_suspects_without_a_matrix_of_their_width(monkeypatch):
    features, classes = clusters([40, 40, 40], width=100_000)  # whose covariance would take 40 GB
    classes[[3, 50]] = 2
    assert suspects(judged(ClassHead("abc"), features, classes)[0]) == [3, 50]
    narrow = features[:, :300]
    exact = Projection(narrow).for_matching(narrow)
    monkeypatch.setattr(out_of_fold, "MAX_EXACT_WIDTH", 100)
    found = Projection(narrow).for_matching(narrow)
    torch.testing.assert_close(found @ found.T, exact @ exact.T, atol=1e-4, rtol=0)


def test_identical_features_leave_nothing_to_judge_by():
    scores, _ = judged(ClassHead("ab"), torch.ones(40, 8), torch.arange(40) % 2)
    assert not (scores > 0.51).any()


def test_folds_keep_groups_and_chains_of_copies_together_and_spread_each_class():
    groups, strata = np.arange(200), np.arange(200) // 100
    none = Matches(groups[:0], groups[:0], [])
    assert np.bincount(FOLDS * strata + assign_folds(groups, strata, none)).tolist() == [20] * 10
    groups[50:60] = 3
    folds = assign_folds(groups, strata, Matches(np.array([1, 2, 55]), np.array([0, 1, 2]), [1, 1, 1]))
    assert len({*folds[:4], *folds[50:60]}) == 1
    assert len(set(folds)) == FOLDS


def test_classes_whose_images_are_all_alike_are_still_checked():
    features, true = clusters([30] * 8)
    labels = true.clone()
    labels[::60] += 1
    alike = features[30 * true] + 0.01 * features
    assert suspects(judged(ClassHead("abcdefgh"), alike, labels)[0]) == [0, 60, 120, 180]


def test_near_duplicates_are_found_across_blocks(monkeypatch):
    monkeypatch.setattr(out_of_fold, "_BLOCK_VALUES", 16**2)
    features, _ = clusters([50, 50])
    features[[5, 90]] = features[[2, 40]] + 0.1 * features[[7, 8]]
    vectors = Projection(features).for_matching(features)
    among, across = near_duplicates(vectors, None, idle), near_duplicates(vectors[60:], vectors[:60], idle)
    assert (among.queries.tolist(), among.nearest.tolist()) == ([5, 90], [2, 40])
    assert (across.queries.tolist(), across.nearest.tolist()) == ([30], [40])


@pytest.fixture(scope="module")
def mislabelled(tmp_path_factory):
    """A head on a frozen backbone. Each split has a wrong label, and one image is in both."""
    folder, rng = tmp_path_factory.mktemp("mislabelled"), np.random.default_rng(0)
    for name, colour in {"red": (170, 90, 90), "green": (90, 170, 90), "blue": (90, 90, 170)}.items():
        for number in range(30):
            pixels = rng.integers(-60, 60, (8, 8, 3)).repeat(4, 0).repeat(4, 1) + colour
            save_image(
                folder / "data" / ("train" if number < 24 else "val") / name / f"{name}{number}.png", pixels
            )
    data = folder / "data"
    shutil.move(data / "train/red/red0.png", data / "train/blue")
    shutil.move(data / "val/green/green29.png", data / "val/red")
    Image.open(data / "train/green/green1.png").save(data / "val/green/copy.jpg", quality=98, subsampling=0)
    (folder / "net.py").write_text(
        "from torch import nn\n"
        "def net(classes):\n"
        "    return nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(192, classes))\n"
    )
    flags = f"--model {folder}/net.py:net --freeze backbone --image-size 32 --centre 1 --steps 5 --replicas 1"
    return Path(train(data, folder / "run", flags)["run"])


@pytest.mark.slow
def test_eval_python_and_the_report_give_the_same_suspects_in_all_splits(mislabelled):
    result = answer("eval", mislabelled, "--suspects", "--replicas", 2)
    found = {
        (Path(each["path"]).name, each["split"], each["label"], each["likely"]) for each in result["suspects"]
    }
    assert found == {("red0.png", "train", "blue", "red"), ("green29.png", "val", "red", "green")}
    assert 0.5 < result["suspects"][1]["score"] <= result["suspects"][0]["score"] <= 1
    assert (result["images"], result["checked"]) == (19, 91)
    assert "top1" in result["metrics"]
    (duplicate,) = result["duplicates"]
    assert [(Path(each["path"]).name, each["split"]) for each in duplicate["images"]] == [
        ("copy.jpg", "val"),
        ("green1.png", "train"),
    ]

    paths = [each["path"] for each in result["suspects"]]
    assert [each["path"] for each in Run(mislabelled, quiet=True).suspects(replicas=1)["suspects"]] == paths
    (reported,) = answer("report", mislabelled, "--out", "page.html", "--replicas", 1)["runs"]
    assert [each["path"] for each in reported["suspects"]] == paths
    section = Path("page.html").read_text().partition('id="suspect-labels"')[2].partition("</section>")[0]
    assert section.count("<img") == 4
    assert "<div>labelled blue</div><div>likely red</div>" in section


@pytest.mark.slow
def test_the_report_checks_the_images_that_it_has_time_for_and_says_so(mislabelled, monkeypatch):
    monkeypatch.setattr(report, "MAX_FEATURE_SECONDS", 0.0)
    monkeypatch.setattr(report, "_review", lambda *_: Missing("It takes time."))
    events = []
    (data,) = report.report([mislabelled], Path("page.html"), PlanOverrides(replicas=1), events.append)
    check = data.labels.check
    assert 0 < check.skipped == 91 - check.images < 91  # one batch, with enough images of every class
    assert any(f"on {check.images} of 91 images" in getattr(event, "text", "") for event in events)
    assert "This is from a sample" in Path("page.html").read_text()


@pytest.mark.slow
def test_other_data_can_be_checked_and_is_printed_as_text(mislabelled):
    lines = abreast(
        "eval", mislabelled, mislabelled.parent / "data/train", "--suspects", "--replicas", 1
    ).stdout
    assert "For 1 of 72 images" in lines
    assert "red0.png (val): labelled blue; likely red" in lines
    assert "No image has a near-duplicate" in lines


def test_a_backbone_that_has_learnt_the_labels_is_never_used(finished):
    scratch = open_run(Path(finished["run"])).recipe

    def with_model(**changes):
        return dataclasses.replace(scratch, model=dataclasses.replace(scratch.model, **changes))

    assert not has_own_features(scratch)
    assert has_own_features(with_model(freeze="backbone"))
    fine_tuning = dataclasses.replace(scratch.fine_tuning, is_on=True)
    assert not has_own_features(dataclasses.replace(with_model(freeze="backbone"), fine_tuning=fine_tuning))
    assert has_own_features(pretrained := with_model(pretrained=True))
    assert not has_own_features(
        dataclasses.replace(pretrained, init=dataclasses.replace(scratch.init, path="earlier"))
    )


def test_what_cannot_be_checked_is_refused_with_the_reason(finished):
    recipe = open_run(Path(finished["run"])).recipe
    detector = dataclasses.replace(recipe, data=dataclasses.replace(recipe.data, task="detect"))
    assert not why_not_checked(recipe)
    assert "was trained to detect" in why_not_checked(detector)
    assert "Leave out --follow or --suspects" in refusal("eval", finished["run"], "--suspects", "--follow")
    assert "--features is for --suspects" in refusal("eval", finished["run"], "--features", "resnet18")
