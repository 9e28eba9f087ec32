"""Training, evaluating and predicting with detectors."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from annotating import COLOURS, squares, write, write_coco
from helpers import abreast, answer, events, notes, refusal, train, train_arguments, weights
from PIL import Image
from recipes import machine, resolved_job
from test_boxes import rotated_photos

from abreast.config.errors import InputError
from abreast.models.facts import ModelSpec
from abreast.models.inspection import inspect_model
from abreast.planner.slice_size import slice_advice
from abreast.runs.folder import open_run
from abreast.tasks.detect.average_precision import average_precisions
from abreast.tasks.table import model_adapter


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("scenes"), {"train": squares(60), "val": squares(15, seed=1)})


@pytest.fixture(scope="module")
def trained(scenes, tmp_path_factory):
    flags = "--model nets:one_stage --image-size 96 --steps 200 --lr 0.005"
    return train(scenes, tmp_path_factory.mktemp("trained") / "run", flags)


def build(spec):
    return model_adapter("detect", spec.name).build(spec)


def pycocotools_map(annotations, predictions):
    from pycocotools.coco import COCO  # late, so that the GPU test here runs without it
    from pycocotools.cocoeval import COCOeval

    truth = COCO(annotations)
    images = {image["file_name"]: number for number, image in truth.imgs.items()}
    classes = {category["name"]: number for number, category in truth.cats.items()}
    results = [
        {
            "image_id": images[Path(each["path"]).name],
            "category_id": classes[found["label"]],
            "score": found["score"],
        }
        | {"bbox": [*found["box"][:2], *np.subtract(found["box"][2:], found["box"][:2])]}
        for each in predictions
        for found in each["boxes"]
    ]
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return dict(zip(("map", "map50", "map75"), evaluation.stats, strict=False))


@pytest.mark.slow
def test_a_detector_learns_and_reports_each_class(trained):
    assert min(trained["metrics"][f"ap50/{name}"] for name in COLOURS) > 0.9
    assert answer("eval", trained["run"])["metrics"] == pytest.approx(trained["metrics"])


@pytest.mark.slow
def test_predictions_are_in_the_upright_pixels_of_the_original_and_are_drawn(trained):
    rotated_photos("upright")
    Image.open("data/1.jpg").resize((800, 480)).save("data/9.jpg")
    predictions = answer("predict", trained["run"], "data", "--draw", "data", "--min-score", 0.3)
    assert len(predictions) == 9
    for each, scale in zip(predictions, [1] * 8 + [8], strict=True):
        assert each["boxes"][0]["label"] == "red"
        assert np.divide(each["boxes"][0]["box"], scale) == pytest.approx((60, 10, 90, 30), abs=6)
    drawn, original = (np.asarray(Image.open(f"data/{name}.jpg"), int) for name in ("9-2", "9"))
    left, top, right, bottom = map(round, predictions[8]["boxes"][0]["box"])
    assert np.abs(drawn - original)[top:bottom, left + 1].mean() > 40
    assert np.abs(drawn - original)[bottom + 20 :, :right].mean() < 3
    assert "\tred\t" in abreast("predict", trained["run"], "data/1.jpg").stdout


@pytest.mark.slow
def test_faster_rcnn_gives_one_result_with_slices_and_whole_steps_that_have_no_boxes():
    images = enumerate(squares(12).items())
    write_coco(
        "data", {"train": {name: (pixels, boxes if n < 3 else []) for n, (name, (pixels, boxes)) in images}}
    )
    flags = "--model nets:two_stage --holdout 0 --batch-size 3 --slice-size 1 --steps 8 --precision fp64"
    for run, plan in {"one": "1 --layout contiguous", "two": "2", "three": "3 --exchange all-reduce"}.items():
        train("data", run, f"{flags} --replicas {plan}")
        torch.testing.assert_close(weights(run), weights("one"), atol=1e-8, rtol=1e-8)
        assert len([event for event in events(run, "stepped") if 0 < event["loss"] < math.inf]) == 8
        assert "skip" not in notes(run)


@pytest.mark.slow
def test_a_detector_resumes_to_the_same_bytes(scenes):
    flags = (
        "--model nets:two_stage --batch-size 4 --slice-size 1 --steps 9 --exact --save-every 4 --replicas 1"
    )
    train(scenes, "run", flags)
    uninterrupted = Path("run/model.safetensors").rename("straight").read_bytes()
    for path in Path("run/checkpoints").glob("step-00000000[5-9]*"):
        path.unlink()
    abreast("resume", "run", "--replicas", 2)
    assert events("run", "started")[-1]["step"] == 4
    assert Path("run/model.safetensors").read_bytes() == uninterrupted


@pytest.mark.slow
def test_map_matches_pycocotools_on_any_number_of_replicas(tiny_coco):
    annotations = tiny_coco / "annotations/instances_val2017.json"
    train(
        annotations,
        "run",
        "--model nets:one_stage --image-size 96 --holdout 0 --steps 200 --lr 0.005 --augment none",
    )
    expected = pycocotools_map(annotations, answer("predict", "run", tiny_coco / "val2017"))
    assert expected["map"] > 1e-4
    for replicas in (1, 2, 3):
        result = answer("eval", "run", tiny_coco, "--replicas", replicas, "--threads", 1)
        assert result["images"] == 50
        assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_map_matches_pycocotools_with_crowds_and_near_misses(tiny_coco):
    path = tiny_coco / "annotations/instances_val2017.json"
    document, rng = json.loads(path.read_text()), np.random.default_rng(0)
    class_indices = {category["id"]: index for index, category in enumerate(document["categories"])}
    names = [category["name"] for category in document["categories"]]
    truth, found, predictions = {}, [], []
    for image in document["images"]:
        annotations = [a for a in document["annotations"] if a["image_id"] == image["id"]]
        rows = [
            (
                *a["bbox"][:2],
                *np.add(a["bbox"][:2], a["bbox"][2:]),
                class_indices[a["category_id"]],
                a["iscrowd"],
            )
            for a in annotations
        ]
        truth[image["id"]] = boxes = np.reshape(rows, (-1, 6))
        guesses = boxes.repeat(2, axis=0)
        guesses[:, :4] += rng.uniform(-0.2, 0.2, (len(guesses), 4)) * np.tile(
            guesses[:, 2:4] - guesses[:, :2], 2
        )
        guesses[:, 5] = rng.random(len(guesses))
        found += [(image["id"], *guess) for guess in guesses]
        boxes_found = [{"label": names[int(g[4])], "score": g[5], "box": g[:4].tolist()} for g in guesses]
        predictions.append({"path": image["file_name"], "boxes": boxes_found})
    actual, expected = average_precisions(truth, np.array(found), names), pycocotools_map(path, predictions)
    assert 0.2 < expected["map"] < 0.8
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-9)
    assert average_precisions(truth, np.empty((0, 7)), names)["map"] == 0


@pytest.mark.parametrize(
    ("name", "backbone"),
    [
        ("fcos", "test_vit"),
        ("fasterrcnn", "test_resnet"),
        ("retinanet", "test_convnext"),
        ("ssd", "swin_tiny_patch4_window7_224"),
    ],
)
@pytest.mark.slow
def test_each_detector_on_another_kind_of_backbone(name, backbone):
    spec = ModelSpec(name, 2, (64, 64), task="detect", backbone=backbone)
    detector = model_adapter("detect", name)
    assert inspect_model(spec, detector).has_dynamic_shapes
    model, images = detector.build(spec).module, torch.randn(2, 3, 64, 64)
    nothing, one = torch.empty(0, 5), torch.tensor([[8.0, 8, 40, 50, 1]])
    for targets in ([one, nothing], [nothing, nothing]):
        with torch.autocast("cpu", torch.bfloat16):
            assert detector.loss(model, images, targets).isfinite()
    with torch.no_grad():
        predictions = detector.predict(model.eval()(images), images)
    assert [boxes.shape[1] for boxes in predictions] == [6, 6]
    assert {*torch.cat(predictions)[:, 4].tolist()} <= {0, 1}


@pytest.mark.slow
def test_the_default_recipe_plans_by_trials_and_keeps_the_backbones_norms(scenes):
    stderr = abreast(
        "train", scenes, "--run", "run", "--steps", 3, "--image-size", 64, "--devices", "cpu"
    ).stderr
    assert "fcos on resnet18, pretrained, up to 64x64, batch norm frozen" in stderr
    assert "its error is" not in stderr
    start = build(ModelSpec("fcos", 2, None, True, task="detect", backbone="resnet18")).module.state_dict()
    changed = {name for name, tensor in weights("run").items() if not torch.equal(tensor, start[name])}
    assert "backbone.body.conv1.weight" in changed
    assert not any(".bn" in name for name in changed)
    assert open_run(Path("run")).recipe.task == "detect"


@pytest.mark.slow
def test_coco_weights_are_loaded_except_for_the_class_outputs(monkeypatch):
    name = "ssdlite320_mobilenet_v3_large"
    spec = ModelSpec(name, 2, None, pretrained=True, task="detect")
    monkeypatch.setenv("TORCH_HOME", str(Path("torch").absolute()))
    monkeypatch.setattr(
        torchvision.models.get_model_weights(name).DEFAULT.value, "url", Path("coco.pth").absolute().as_uri()
    )
    with pytest.raises(InputError, match="cannot be fetched"):
        build(spec)
    published = torchvision.models.get_model(name, weights_backbone=None).state_dict()
    torch.save(published, "coco.pth")
    loaded = build(spec).module.state_dict()
    assert {key.split(".")[1] for key in loaded if not torch.equal(loaded[key], published[key])} == {
        "classification_head"
    }
    torchvision.models.get_model(name, weights_backbone=None, num_classes=3).load_state_dict(loaded)


def test_a_batch_of_one_on_four_gpus_is_told_how_to_use_them():
    job = resolved_job(
        machine(gpus=4),
        task="detect",
        fit="keep",
        centre=1.0,
        batch_size=1,
        optimizer="sgd",
        lr=3e-4,
        steps=2000,
    )
    assert slice_advice(job.recipe, job.model_facts, job.devices, None) == [
        "A batch of 1 is 1 slice, so 3 of 4 GPUs will be idle. To use them all: --batch-size 4 "
        "--slice-size 1 --lr 0.0012 --steps 500."
    ]


@pytest.mark.slow
def test_data_reports_invalid_boxes_and_draws_the_rest(scenes):
    write("boxes.csv", "file,class,xmin,ymin,xmax,ymax\ns0_1.png,red,5,5,60,60\ns0_2.png,red,9,9,3,3")
    flags = (
        "--image-root",
        scenes / "train2017",
        "--holdout",
        0,
        "--model",
        Path(__file__).with_name("nets.py:one_stage"),
    )
    found = answer("data", "boxes.csv", *flags, "--sheet", "sheet.png")
    assert (found["images"], found["counts"]) == (2, {"train": {"red": 1}})
    assert [(Path(p["path"]).name, p["reason"]) for p in found["problems"]] == [
        ("s0_2.png", "1 box is inverted and left out")
    ]
    assert Image.open("sheet.png").width > 1000


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model nets:plain", "must return torchvision's FasterRCNN"),
        ("--model fasterrcnn_resnet50", "Did you mean fasterrcnn_resnet50_fpn"),
        ("--model nets:one_stage --metric top1", "--metric must be one of map, map50"),
    ],
)
@pytest.mark.slow
def test_invalid_detection_arguments_are_refused(scenes, flags, message):
    assert message in refusal(*train_arguments(scenes, "run", flags))


@pytest.mark.parametrize("name", ["fcos", "ssd300_vgg16"])
def test_a_detector_is_refused_for_another_task(name):
    with pytest.raises(InputError, match=f"{name} is a detector, so it needs images with boxes"):
        model_adapter("classify", name)


def test_classes_in_folders_cannot_be_detected(colours):
    assert "to detect all of" in refusal(*train_arguments(colours, "run", "--task detect"))


@pytest.mark.gpu
def test_a_gpu_samples_the_same_boxes_as_the_cpu(scenes):
    flags = "--model nets:two_stage --batch-size 4 --slice-size 2 --steps 3 --precision fp64 --optimizer sgd"
    train(scenes, "cpu", flags)
    train(scenes, "gpu", f"{flags} --devices cuda")
    torch.testing.assert_close(weights("gpu"), weights("cpu"), atol=1e-5, rtol=1e-5)
