"""DETR, RT-DETR and D-FINE through transformers."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from annotating import squares, write_coco
from helpers import abreast, answer, events, notes, train, weights
from PIL import Image
from test_compilation import graphs  # noqa: F401
from test_export import exported, untrained
from transformers.loss import loss_for_object_detection

import abreast as package
from abreast.config.errors import InputError
from abreast.config.outputs import Outputs
from abreast.engine.compilation import compile_model
from abreast.engine.randomness import PortableRandom
from abreast.models.facts import ModelSpec
from abreast.models.initial_weights import OutputTransfer
from abreast.models.inspection import inspect_model
from abreast.planner.compilation import blocks_to_compile
from abreast.runs.folder import open_run
from abreast.tasks.detect.models.transformers_classes import ClassInitialiser
from abreast.tasks.detect.models.transformers_detectors import QueriesExport, TransformersDetector
from abreast.tasks.detect.models.transformers_files import parse_config
from abreast.tasks.detect.task import Detect
from abreast.tasks.table import model_adapter

pytestmark = pytest.mark.slow

DETECTOR = TransformersDetector()
OTHER_DEVICE = SimpleNamespace(device=torch.device("meta"))  # a backend that CPU tensors need nothing of
CLASSES = ("cat", "traffic light", "dog")
IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
NOTHING, TWO_BOXES = torch.empty(0, 5), torch.tensor([[8.0, 8, 40, 50, 1], [30, 4, 90, 30, 0]])

SMALL = {"d_model": 32, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_queries": 10, "decoder_layers": 2}
SMALL |= {"encoder_layers": 1, "encoder_attention_heads": 2, "decoder_attention_heads": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1] * 4, "layer_type": "basic"}
HYBRID = SMALL | {"encoder_hidden_dim": 32, "decoder_in_channels": [32] * 3, "num_denoising": 8}
HYBRID |= {"encoder_in_channels": [8, 16, 16]}
RT_DETR = HYBRID | {"backbone_config": {"model_type": "rt_detr_resnet", "out_indices": [2, 3, 4], **RESNET}}
HGNET = {"model_type": "hgnet_v2", "out_indices": [2, 3, 4], "stem_channels": [3, 8, 8], "depths": [1] * 4}
HGNET |= {"hidden_sizes": [8, 8, 16, 16], "stage_in_channels": [8, 8, 8, 16], "stage_mid_channels": [8] * 4}
HGNET |= {"stage_out_channels": [8, 8, 16, 16], "stage_num_blocks": [1] * 4, "stage_numb_of_layers": [1] * 4}
CONFIGS = {
    "detr": SMALL | {"backbone_config": {"model_type": "resnet", "out_indices": [4], **RESNET}},
    "rt_detr": RT_DETR,
    "rt_detr_v2": RT_DETR,
    "d_fine": HYBRID | {"backbone_config": HGNET, "depth_mult": 0.34},
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A folder with a small model of each architecture, in which no two layers are equal."""
    root = tmp_path_factory.mktemp("published")
    for kind, values in CONFIGS.items():
        torch.manual_seed(0)
        values = json.loads(json.dumps(values)) | {"id2label": dict(enumerate(CLASSES))}
        config = transformers.AutoConfig.for_model(kind, **values, tie_word_embeddings=False)
        model = transformers.AutoModelForObjectDetection.from_config(config)
        for name, tensor in model.state_dict().items():
            if tensor.ndim > 1:
                torch.nn.init.normal_(tensor, std=tensor[0].numel() ** -0.5)
            elif name.endswith(("running_mean", "bias")):
                tensor += 0.1 * torch.randn_like(tensor)
        model.save_pretrained(root / kind)
    return root


def pretrained(name, classes, images=IMAGES, targets=None):
    """The model as a run on these classes starts."""
    spec = ModelSpec(str(name), len(classes), None, pretrained=True, task="detect")
    model = DETECTOR.build(spec).module
    targets = torch.empty(len(images), 0, 6) if targets is None else targets
    DETECTOR.initialiser(model, spec, Outputs(tuple(classes))).init_from_data(images, targets)
    return model


@torch.no_grad()
def library_boxes(model, images, size):
    is_detr = model.config.model_type == "detr"
    processor = transformers.DetrImageProcessor() if is_detr else transformers.RTDetrImageProcessor()
    found = processor.post_process_object_detection(model.eval()(images), 0.0, [size] * len(images))
    return [torch.column_stack([each["boxes"], each["labels"], each["scores"]]).double() for each in found]


@pytest.mark.parametrize("kind", CONFIGS)
def test_each_architecture_gives_the_librarys_boxes_and_a_loss(published, kind):
    model = pretrained(published / kind, CLASSES)
    original = transformers.AutoModelForObjectDetection.from_pretrained(published / kind)
    with torch.no_grad():
        found = DETECTOR.predict(model.eval()(IMAGES), IMAGES)
    torch.testing.assert_close(found, library_boxes(original, IMAGES, (64, 96)), atol=1e-3, rtol=1e-4)
    DETECTOR.loss(model.train(), IMAGES, [NOTHING, NOTHING]).backward()
    assert all(each.grad.isfinite().all() for each in model.parameters() if each.grad is not None)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert DETECTOR.loss(model, IMAGES, [TWO_BOXES, NOTHING]).isfinite()
        assert model(IMAGES).pred_boxes.dtype == torch.float32


@pytest.mark.parametrize("kind", ["detr", "rt_detr_v2", "d_fine"])
def test_the_loss_is_the_same_in_fp64_by_which_plans_are_checked(published, kind):
    model, losses = pretrained(published / kind, CLASSES), []
    for dtype in (torch.float32, torch.float64):
        torch.manual_seed(0)
        with PortableRandom(OTHER_DEVICE):
            losses.append(DETECTOR.loss(model.to(dtype), IMAGES.to(dtype), [TWO_BOXES, NOTHING]).item())
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_real_detr_predicts_what_the_library_does(tiny_coco):
    name, photo = "facebook/detr-resnet-50", min((tiny_coco / "val2017").iterdir())
    original = transformers.AutoModelForObjectDetection.from_pretrained(name)
    processor = transformers.AutoImageProcessor.from_pretrained(name, size={"height": 320, "width": 320})
    image = Image.open(photo).convert("RGB")
    (expected,) = library_boxes(original, processor(image, return_tensors="pt").pixel_values, (320, 320))

    defaults = DETECTOR.build(ModelSpec(name, 1, None)).defaults
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
    pixels = torch.nn.functional.interpolate(pixels, (320, 320), mode="bilinear", antialias=True)
    mean, std = (torch.tensor(defaults[key])[:, None, None] for key in ("mean", "std"))
    images = (pixels / 255 - mean) / std
    classes = [name for _, name in sorted(original.config.id2label.items())]
    with torch.no_grad():
        (found,) = DETECTOR.predict(pretrained(name, classes, images).eval()(images), images)
    is_sure = expected[:, 5] > 0.7
    assert is_sure.any()
    torch.testing.assert_close(found[is_sure], expected[is_sure], atol=0.01, rtol=1e-4)


def test_a_class_starts_as_the_one_of_its_name_or_as_those_that_its_boxes_are_taken_for(published):
    original = transformers.AutoModelForObjectDetection.from_pretrained(published / "detr")
    model = DETECTOR.build(ModelSpec(str(published / "detr"), 4, None)).module
    found = SimpleNamespace(  # a cat or else a dog on the left, and a traffic light on the right
        pred_boxes=torch.tensor([[[0.25, 0.5, 0.5, 1], [0.75, 0.5, 0.5, 1]]]),
        logits=torch.tensor([[[0.6, 0, 0.3, 0.1], [0, 0.3, 0, 0.7]]]).log(),
    )
    original.forward = lambda images: found
    targets = torch.tensor([[[0, 0, 48, 64, 1, 0], [48, 0, 96, 64, 2, 0], [-1] * 6]])
    classes = ["Traffic_Light", "raccoon", "lamp", "unseen"]
    ClassInitialiser(model, original, classes).init_from_data(IMAGES[:1], targets)
    cat, light, dog, no_object = original.class_labels_classifier.weight
    expected = torch.stack([light, (2 * cat + dog) / 3, light, (2 * cat + light + dog) / 4, no_object])
    torch.testing.assert_close(model.class_labels_classifier.weight, expected)


@pytest.mark.parametrize(
    ("kind", "key"),
    [("detr", "class_labels_classifier.weight"), ("d_fine", "model.denoising_class_embed.weight")],
)
def test_init_carries_classes_and_no_object_over_to_other_classes(published, kind, key):
    spec = ModelSpec(str(published / kind), 2, None, task="detect")
    before, now = Outputs(CLASSES), Outputs(("dog", "cat"))
    transfer = OutputTransfer(DETECTOR.build(spec).module, spec, DETECTOR, before=before, now=now)
    saved = torch.randn(4, 32)
    assert torch.equal(transfer.convert(key, saved), saved[[2, 0, 3]])


def test_the_loss_makes_no_all_reduce_although_an_accelerator_exists(published, monkeypatch):
    model = pretrained(published / "detr", CLASSES).eval()
    alone = DETECTOR.loss(model, IMAGES, [TWO_BOXES, NOTHING])
    monkeypatch.setattr(loss_for_object_detection.PartialState, "_shared_state", {"num_processes": 2})
    monkeypatch.setattr(loss_for_object_detection, "reduce", lambda _: pytest.fail("all-reduce"))
    assert DETECTOR.loss(model, IMAGES, [TWO_BOXES, NOTHING]) == alone


@pytest.mark.parametrize("kind", ["nets.py:one_stage", "nets.py:two_stage", "detr"])
def test_the_compiler_gets_the_parts_whose_shapes_no_box_changes(published, graphs, kind):  # noqa: F811
    torch._dynamo.config.recompile_limit = 8
    name = str(published / kind if kind in CONFIGS else Path(__file__).with_name(kind))
    spec, detector = ModelSpec(name, 2, (64, 96), task="detect"), model_adapter("detect", name)
    model = detector.build(spec).module
    compiled = compile_model(model, blocks_to_compile(inspect_model(spec, detector), "none"))
    recipe, dataset = SimpleNamespace(model=spec), SimpleNamespace(outputs=Outputs(("a", "b")))
    task, targets = Detect(recipe, dataset), torch.nn.functional.pad(TWO_BOXES, (0, 1)).expand(2, -1, -1)

    torch.manual_seed(0)
    expected = task.loss_for_comparison(model, model, IMAGES, targets)
    torch.manual_seed(0)
    torch.testing.assert_close(task.loss_for_comparison(model, compiled, IMAGES, targets), expected)
    assert (traced := len(graphs)) >= 2  # so the planner's comparison goes through the compiled code
    detector.loss(compiled, IMAGES, [TWO_BOXES[:1], NOTHING]).backward()
    assert len(graphs) == traced


@pytest.mark.parametrize(("kind", "form"), [("detr", "torch"), ("d_fine", "onnx")])
def test_an_export_has_the_box_and_scores_of_each_query(published, kind, form):
    settings = {"model": str(published / kind), "image_size": (64, 96), "fit": "squash", "centre": 1.0}
    run = untrained(Outputs(CLASSES), task="detect", metric="map", **settings)
    safetensors.torch.save_file(pretrained(published / kind, CLASSES).state_dict(), "model.safetensors")
    description = exported(run, form)  # which compares the file's outputs with the model's
    assert [output["name"] for output in description["outputs"]] == ["boxes", "scores"]


def test_the_export_check_forgives_only_the_order_of_the_queries():
    module, boxes = QueriesExport(torch.nn.Identity(), Outputs(CLASSES)), torch.rand(2, 5, 4)
    assert module.error(boxes.flip(1), boxes) == 0
    assert module.error(boxes.flip(0), boxes) > 0.01
    assert module.error(boxes[:, [0, 0, 2, 3, 4]], boxes) > 0.01


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b"{", "is not valid JSON"),
        ("config.json", b"[" * 10**5, "is not valid JSON"),
        ("config.json", b'{"model_type": "own", "auto_map": {}}', "is of the type 'own'"),
        ("config.json", b'{"model_type": "detr", "d_model": "wide"}', "cannot read the config"),
        ("config.json", b'{"model_type": "detr", "quantization_config": {"bits": 4}}', "is quantized"),
        ("config.json", b'{"model_type": "detr", "backbone": "local-dir:./other"}', "another repository"),
        ("preprocessor_config.json", b'{"image_mean": "grey"}', "must be lists of numbers"),
        ("model.safetensors", None, "loads no pickle"),
        ("model.safetensors", b"cut short", "transformers cannot load"),
        ("model.safetensors", safetensors.torch.save({"x": torch.ones(1)}), "of the detector's tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_that_is_no_such_detector_is_refused_by_cause(published, file, content, message):
    folder = Path(shutil.copytree(published / "detr", "model")).absolute()
    (folder / file).write_bytes(content) if content else (folder / file).unlink()
    with pytest.raises(InputError, match=message):
        pretrained(folder, CLASSES)


def test_a_config_cannot_name_code_to_fetch(published):
    values = json.loads((published / "detr/config.json").read_text())
    for part in (values, values["backbone_config"]):
        part |= {"_attn_implementation": "someone/kernel", "auto_map": {"AutoConfig": "someone/code--x.Y"}}
    config = parse_config(json.dumps(values), "model")
    assert config._attn_implementation is config.backbone_config._attn_implementation is None
    assert "someone" not in config.to_json_string(use_diff=False)


def test_a_config_cannot_name_a_pickle_as_the_weights(published, monkeypatch):
    folder = Path(shutil.copytree(published / "detr", "model")).absolute()
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | {"transformers_weights": "adapter_model.bin"}))
    torch.save({}, folder / "adapter_model.bin")
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("a pickle was loaded"))
    torch.testing.assert_close(
        pretrained(folder, CLASSES).state_dict(), pretrained(published / "detr", CLASSES).state_dict()
    )


def test_a_given_architecture_has_its_own_normalisation():
    config = json.dumps(CONFIGS["rt_detr"] | {"model_type": "rt_detr"})
    assert DETECTOR.build(ModelSpec("./gone", 2, None, model_config=config)).defaults["std"] == (1, 1, 1)


def test_hub_names_are_for_detection_and_need_the_extra(monkeypatch):
    with pytest.raises(InputError, match="only for --task detect"):
        model_adapter("classify", "google/vit-base-patch16-224")
    assert model_adapter("classify", "hf-hub:timm/resnet18.a1_in1k")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "scipy")
    with pytest.raises(InputError, match=r"needs scipy: pip install 'abreast\[transformers\]'"):
        model_adapter("detect", "facebook/detr-resnet-50")


@pytest.fixture(scope="module")
def run(published, tmp_path_factory):
    """A D-FINE run on one replica, and the same with unequal shares. Their model's folder is then deleted."""
    root = tmp_path_factory.mktemp("d_fine")
    images = {name: (pixels, boxes[: n % 3]) for n, (name, (pixels, boxes)) in enumerate(squares(9).items())}
    write_coco(root / "data", {"train": images, "val": squares(3, seed=1)})
    shutil.copytree(published / "d_fine", root / "model")
    flags = f"--model {root}/model --image-size 64 --batch-size 3 --slice-size 1 --steps 4 --save-every 2"
    for replicas in (1, 2):
        train(root / "data", root / f"on{replicas}", f"{flags} --exact --replicas {replicas}")
    shutil.rmtree(root / "model")
    return root / "on1"


def test_unequal_shares_of_slices_give_the_same_weights(run, published):
    torch.testing.assert_close(weights(run.with_name("on2")), weights(run), atol=0, rtol=0)
    assert "skip" not in notes(run)
    start = pretrained(published / "d_fine", ["a", "b", "c"]).state_dict()
    changed = {key for key, tensor in weights(run).items() if not torch.equal(tensor, start[key])}
    assert "model.decoder.layers.0.mlp.layers.0.weight" in changed
    assert not any("backbone" in key for key in changed)
    assert open_run(run).recipe.image.std == (1, 1, 1)


def test_a_run_resumes_without_the_published_model(run):
    shutil.copytree(run, "run")
    uninterrupted = Path("run/model.safetensors").rename("straight").read_bytes()
    next(Path("run/checkpoints").glob("step-000000004*")).unlink()
    abreast("resume", "run")
    assert events("run", "started")[-1]["step"] == 2
    assert Path("run/model.safetensors").read_bytes() == uninterrupted


def test_a_run_predicts_what_the_library_does_with_its_saved_model(run):
    photo = Image.effect_noise((64, 64), 60).convert("RGB")
    photo.save("photo.png")
    (prediction,) = answer("predict", run, "photo.png")
    package.load(run).save_pretrained("saved")
    saved = transformers.AutoModelForObjectDetection.from_pretrained("saved")
    images = torch.from_numpy(np.array(photo)).permute(2, 0, 1)[None] / 255
    for found, expected in zip(prediction["boxes"], library_boxes(saved, images, (64, 64))[0], strict=True):
        assert found["label"] == saved.config.id2label[int(expected[4])]
        assert [*found["box"], found["score"]] == pytest.approx(expected[[0, 1, 2, 3, 5]].tolist(), abs=0.01)
