"""Boxes, from each form of annotation to the slice that the model sees."""

import contextlib
import io
import shutil
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from annotating import (
    COLOURS,
    box_rows,
    coco_text,
    csv_text,
    squares,
    voc_text,
    write,
    write_coco,
    write_images,
    write_tables,
    write_voc,
    write_yolo,
    yolo_text,
)
from helpers import save_image
from hypothesis import given
from hypothesis import strategies as st
from listing import Listing, fingerprint
from PIL import Image
from recipes import recipe
from test_record_files import example, framed
from test_tables import seeded

from abreast.config.errors import InputError
from abreast.config.plan import slice_indices
from abreast.data import storage
from abreast.data.decode import decode
from abreast.data.loader import Loader
from abreast.data.rng import samples_at
from abreast.data.sources.protobuf import parse_prototext
from abreast.engine.feed import Feed
from abreast.planner.job import ResolvedJob
from abreast.tasks.detect.boxes import boxes_of
from abreast.tasks.detect.formats.records import read_label_map

SPLITS = {"train": squares(10), "val": squares(5, seed=1)}
TRUTH = [
    sorted((fingerprint(pixels.astype(np.uint8)), sorted(boxes)) for pixels, boxes in scenes.values())
    for scenes in SPLITS.values()
]
UNDOING = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def all_boxes(listing):
    """Returns each image's fingerprint and boxes, for training and for validation."""
    dataset = listing.dataset

    def one(row):
        boxes = [(listing.classes[int(box[4])], *box[:4].round(3).tolist()) for box in boxes_of(dataset, row)]
        return fingerprint(decode(dataset.index.read(row))), sorted(boxes)

    return [sorted(map(one, split.array)) for split in (dataset.train, dataset.val)]


def detecting(**settings):
    return recipe(
        **{"task": "detect", "fit": "keep", "centre": 1.0, "image_size": (128, 128), "jitter": 0.0} | settings
    )


@pytest.mark.parametrize("writer", [write_coco, write_voc, write_yolo, write_tables])
def test_a_layout_is_found_in_a_folder_and_in_an_archive(writer):
    folder = writer("data", SPLITS)
    for data in (
        folder,
        shutil.make_archive("data", "zip", ".", "data"),
        shutil.make_archive("data", "gztar", "data"),
    ):
        listing = Listing(data)
        assert (listing.classes, all_boxes(listing), listing.problems) == (("green", "red"), TRUTH, [])


def test_an_annotation_file_can_be_passed_directly():
    write_coco("coco", SPLITS)
    write_yolo("yolo", SPLITS)
    write_tables("csv", SPLITS)
    assert (
        all_boxes(Listing("coco/annotations/instances_train2017.json", val="csv/data/val_labels.csv"))
        == TRUTH
    )
    assert all_boxes(Listing("yolo/data.yaml")) == TRUTH


def test_images_of_one_name_in_different_splits_are_told_apart():
    for split, scenes in SPLITS.items():
        renamed = {f"{n}.png": scene for n, scene in enumerate(scenes.values())}
        for form in ("coco", "voc"):
            write_images(f"{form}/{split}", renamed)
        write(f"coco/{split}/_annotations.coco.json", coco_text(renamed))
        for name, (_, boxes) in renamed.items():
            write(f"voc/{split}/{name[:-4]}.xml", voc_text(boxes, "0.png"))
    assert all_boxes(Listing("coco")) == all_boxes(Listing("voc")) == TRUTH


def test_rows_of_a_database_with_paths_or_with_the_images():
    rows = [(*row, split) for split, scenes in SPLITS.items() for row in box_rows(scenes)]
    write_images(".", SPLITS["train"] | SPLITS["val"])
    with contextlib.closing(sqlite3.connect("a.db")) as database, database:
        database.execute("create table t (path, label, x1, y1, x2, y2, split, content)")
        database.executemany(
            "insert into t values (?,?,?,?,?,?,?,?)", [(*r, Path(r[0]).read_bytes()) for r in rows[::-1]]
        )
    for columns in ("path, x1, y1, x2, y2", "content as image, x1 as x, y1 as y, x2 - x1 as w, y2 - y1 as h"):
        assert all_boxes(Listing("a.db", query=f"select label, split, {columns} from t")) == TRUTH


def record_of(pixels, boxes, texts):
    encoded, (height, width) = io.BytesIO(), pixels.shape[:2]
    Image.fromarray(pixels.astype(np.uint8)).save(encoded, "png")
    features = {"image/encoded": [encoded.getvalue()]}
    for index, (split, length) in enumerate(
        {"xmin": width, "ymin": height, "xmax": width, "ymax": height}.items(), 1
    ):
        features[f"image/object/bbox/{split}"] = [box[index] / length for box in boxes]
    if texts:  # which win over the numbers
        features["image/object/class/text"] = [{"red": b"/m/r", "green": b"green"}[box[0]] for box in boxes]
    features["image/object/class/label"] = [1 if texts else {"red": 7, "green": 1}[box[0]] for box in boxes]
    return framed([example(features)])


@pytest.mark.parametrize("texts", [True, False])
def test_records_with_a_label_map(texts):
    write(
        "data/map.pbtxt",
        "item { id: 7 name: '/m/r' display_name: \"red\" }  # it's\r\nitem: {name: 'green', id: 1};",
    )
    for split, scenes in SPLITS.items():
        Path(f"data/{split}.record").write_bytes(
            b"".join(record_of(*scene, texts) for scene in scenes.values())
        )
    assert all_boxes(Listing("data")) == TRUTH


def test_a_torchvision_detection_dataset_is_read():
    write_images(".", SPLITS["train"])
    samples = [
        (name, {"boxes": [b[1:] for b in boxes], "labels": [b[0] for b in boxes]})
        for name, (_, boxes) in SPLITS["train"].items()
    ]
    write(
        "own.py", f"from PIL import Image\ndef data():\n    return [(Image.open(n), t) for n, t in {samples}]"
    )
    assert all_boxes(Listing("own.py:data", 0))[0] == TRUTH[0]


def test_every_format_of_the_raccoon_dataset_gives_the_same_boxes(raccoon):
    def by_name(listing, rows):
        return {
            listing.dataset.index.read(row): sorted(boxes_of(listing.dataset, row).round(2).tolist())
            for row in rows
        }

    shutil.copytree(raccoon, "voc", ignore=shutil.ignore_patterns("data"))
    found, voc, records = Listing(raccoon), Listing("voc", 0), Listing(raccoon / "data/test.record", 0)
    assert (
        len(found.dataset.train.array),
        len(found.dataset.val.array),
        len(found.dataset.index.records),
    ) == (160, 40, 217)
    tested = by_name(found, found.dataset.val.array)
    assert by_name(records, range(40)) == tested
    everything = by_name(voc, range(200))
    assert {image: everything[image] for image in tested} == tested


@pytest.mark.parametrize(
    ("name", "images", "classes"), [("pets", 10, 37), ("raccoon", 12, 1), ("domino", None, None)]
)
def test_records_that_tensorflow_wrote(shared, name, images, classes):
    listing = Listing(shared / "formats/tfrecord/detection" / name, 0)
    assert (listing.dataset.index.task, listing.problems) == ("detect", [])
    assert images is None or (len(listing.dataset.index), len(listing.classes)) == (images, classes)


def test_invalid_boxes_are_counted_and_reported_by_file():
    pixels, valid = np.zeros((50, 100, 3)), ("red", 1, 1, 20, 20)
    faulty = {
        "empty": ("red", 5, 5, 5, 9),
        "inverted": ("red", 40, 30, 20, 10),
        "outside the image and left out": ("red", 100, 0, 130, 20),
        "partly outside": ("red", 90, 40, 130, 70),
    }
    scenes = {f"{n}.png": (pixels, [valid, box]) for n, box in enumerate(faulty.values())}
    write_images(".", scenes)
    write("boxes.csv", csv_text(scenes))
    listing = Listing("boxes.csv", 0)
    for number, (fault, problem) in enumerate(zip(faulty, listing.problems, strict=True)):
        assert f"{number}.png: 1 box is {fault}" in problem
    assert [len(boxes_of(listing.dataset, row)) for row in range(4)] == [1, 1, 1, 2]
    assert boxes_of(listing.dataset, 3)[1, :4].tolist() == [90, 40, 100, 50]
    assert listing.notes[0].count("1 box is") == 4


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("a.xml", "<annotation><object><bndbox>", "not valid VOC"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><annotation><bndbox/></annotation>', "declares entities"),
        ("a.txt", "0 30 30 10 10", "in pixels"),
        ("a.json", '{"images": [{"id": 1', "cannot be read as JSON"),
        ("c.json", '{"images": [], "annotations": [{"bbox": [1, 2, 3, 4]}]}', "an entry has no 'categories'"),
        ("c.json", '{"images": ' + "[" * 10**5, "nested too deeply"),
        (
            "a.csv",
            "file,class,xmin,ymin,xmax,ymax\na.png,x,1,2,three,4",
            "line 2: a box's side must be a number",
        ),
        ("a.txt", "a caption", "none has boxes"),
    ],
    ids=range(8),
)
def test_invalid_annotations_are_refused_with_the_cause(path, text, message):
    write_images("data", {"a.png": (np.zeros((50, 50, 3)), [])})
    write(f"data/{path.replace('a.json', 'b.json')}", text)
    with pytest.raises(InputError, match=message):
        Listing("data", task="detect")


def covers_its_colour(pixels, box, colour):
    """Checks that the box is the extent of its colour in the image, to within the blur of a resize."""
    rows, columns = np.nonzero(np.abs(pixels.astype(int) - colour).max(2) < 70)
    return np.allclose(box, (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1), atol=2)


def rotated_photos(form):
    """Writes one upright image in all eight orientations, with its box as each kind of tool records it."""
    pixels = np.zeros((60, 100, 3), np.uint8)
    pixels[10:30, 60:90] = COLOURS["red"]
    for orientation in range(1, 9):
        image, exif = Image.fromarray(pixels), Image.Exif()
        image = image.transpose(Image.Transpose[UNDOING[orientation]]) if orientation > 1 else image
        exif[0x0112] = orientation
        Path("data").mkdir(exist_ok=True)
        image.save(f"data/{orientation}.jpg", exif=exif, quality=98, subsampling=0)
        seen = image if form == "stored" else Image.fromarray(pixels)
        boxes = [("red", *seen.getbbox())]
        if form == "yolo":
            write(f"data/{orientation}.txt", yolo_text(pixels, boxes))
        else:
            write(f"data/{orientation}.xml", voc_text(boxes, size=seen.size[::-1]))


@pytest.mark.parametrize("form", ["stored", "upright", "yolo"])
def test_boxes_follow_exif_rotation(form):
    rotated_photos(form)
    listing = Listing("data", 0)
    assert np.allclose([boxes_of(listing.dataset, row)[0, :4] for row in range(8)], (60, 10, 90, 30))
    batch = Loader(listing.dataset, detecting(augment="none"), None, print).training_batch(
        np.arange(8), np.zeros(8, int)
    )
    for pixels, boxes in zip(batch.pixels.numpy(), batch.targets.numpy(), strict=True):
        assert covers_its_colour(pixels, boxes[0, :4], COLOURS["red"])
    assert f"taken as drawn {'before' if form == 'stored' else 'after'} it" in listing.notes[0]


@pytest.mark.parametrize("fit", ["keep", "squash"])
@pytest.mark.parametrize("augment", ["zoom", "crop", "shift", "none"])
def test_boxes_follow_every_augmentation(augment, fit):
    listing = Listing(write_coco("data", SPLITS))
    loader = Loader(listing.dataset, detecting(augment=augment, fit=fit, min_crop=0.2), None, print)
    batch = loader.training_batch(*samples_at(0, 10, 0, 200))
    found = [
        (pixels, box)
        for pixels, boxes in zip(*(x.numpy() for x in batch[:2]), strict=True)
        for box in boxes
        if box[4] >= 0
    ]
    assert all(
        covers_its_colour(pixels, box[:4], COLOURS[listing.classes[int(box[4])]]) for pixels, box in found
    )
    assert all((box[2:4] - box[:2] >= 1).all() for _, box in found)
    assert 100 < len(found) < 240 if augment in ("zoom", "crop") else len(found) > 230


def test_batches_are_grouped_by_shape_and_cover_each_image_once_per_epoch():
    dataset = Listing(write_coco("data", {"train": squares(96)}), 0).dataset
    loader = Loader(dataset, detecting(batch_size=4, slice_size=2), None, print)
    samples, epochs = loader.sample_order(0, 192)
    assert all(sorted(samples[epochs == epoch]) == [*range(96)] for epoch in (0, 1))
    assert np.array_equal(loader.sample_order(45, 53)[0], samples[45:53])
    alike = [len(np.unique(shapes, axis=0)) == 1 for shapes in dataset.index.sizes[samples].reshape(-1, 4, 2)]
    assert np.mean(alike) > 0.8  # against one in 27 by chance
    for step in range(12):
        slices = [
            loader.training_batch(*loader.sample_order(4 * step + start, 4 * step + start + 2))
            for start in (0, 2)
        ]
        assert loader.slice_pixels(step) == [part.pixels[..., 0].numel() for part in slices]


def test_all_replicas_know_in_which_steps_one_of_them_compiles_a_new_shape():
    dataset = Listing(write_coco("data", {"train": squares(48)}), 0).dataset
    recipe = detecting(batch_size=4, slice_size=2)
    loader, seen, steps = Loader(dataset, recipe, None, print), set(), []
    plan = SimpleNamespace(exact=False)
    contexts = [SimpleNamespace(group=SimpleNamespace(rank=rank), plan=plan) for rank in (0, 1)]
    feeds = [Feed(context, recipe, loader, iter) for context in contexts]
    for step in range(12):
        before = len(seen)
        for rank, feed in enumerate(feeds):
            (index,) = feed.slice_indices(step, (1, 1))
            start = 4 * step + 2 * index
            seen.add((rank, loader.training_batch(*loader.sample_order(start, start + 2)).pixels.shape))
        steps.append(len(seen) > before)
        assert [feed.has_new_shape(step, (1, 1)) for feed in feeds] == [steps[-1]] * 2
    assert 2 < sum(steps) < 12
    assert ResolvedJob(recipe, dataset, *[None] * 4).image_shapes == 3


def test_slices_are_assigned_so_that_replicas_finish_together():
    costs = [9, 1, 8, 2, 7, 3]
    assert [sum(costs[n] for n in slice_indices((3, 3), rank)) for rank in (0, 1)] == [24, 6]
    assert sorted(sum(costs[n] for n in slice_indices((3, 3), rank, costs)) for rank in (0, 1)) == [14, 16]
    assert sorted(n for rank in range(3) for n in slice_indices((4, 0, 2), rank, costs)) == [*range(6)]


def test_real_label_maps_are_parsed(shared):
    paths = sorted((shared / "formats").rglob("*.pbtxt"))
    assert len(paths) == 8
    for path in paths:
        assert len(read_label_map(path).by_id) == path.read_text().count("item")


@seeded
@given(st.text("ab1:{}<>[],;'\"\\# \n", max_size=30))
def test_any_text_parses_or_is_refused_with_its_line(text):
    try:
        outcome = all(field.name for field in parse_prototext(text))
    except ValueError as error:
        outcome = str(error).startswith("line ")
    assert outcome


def test_masks_and_unsplit_originals_are_not_trained_on():
    write_voc("voc", SPLITS)
    write_coco("coco", SPLITS)
    masks = {name: (pixels * 0, boxes) for name, (pixels, boxes) in (SPLITS["train"] | SPLITS["val"]).items()}
    for folder in ("voc/SegmentationClass", "coco/annotations/panoptic"):
        write_images(folder, masks)
    for folder, scenes in {
        ".": SPLITS["train"] | SPLITS["val"],
        "train": SPLITS["train"],
        "test": SPLITS["val"],
    }.items():
        write_images(f"copies/images/{folder}", scenes)
        for name, (_, boxes) in scenes.items():
            write(f"copies/images/{folder}/{name[:-4]}.xml", voc_text(boxes, name))
    assert all_boxes(Listing("voc", task="detect")) == all_boxes(Listing("copies")) == TRUTH
    assert all_boxes(Listing("coco/annotations/instances_train2017.json", 0))[0] == TRUTH[0]


def test_combined_annotation_files_are_skipped_and_folds_are_refused():
    write_images("data", SPLITS["train"] | SPLITS["val"])
    for name, scenes in {
        "train": SPLITS["train"],
        "eval": SPLITS["val"],
        "train_val": SPLITS["train"] | SPLITS["val"],
    }.items():
        write(f"data/{name}.json", coco_text(scenes))
    assert all_boxes(listing := Listing("data")) == TRUTH
    assert "train_val.json is not read" in listing.notes[0]
    write("data/train_fold1.json", coco_text(SPLITS["val"]))
    with pytest.raises(InputError, match="for training, and for validation too"):
        Listing("data")


def test_yolo_follows_its_yaml_to_lists_of_images_with_the_same_name():
    for video, scenes in zip(("day", "night"), SPLITS.values(), strict=True):
        renamed = {f"{n}.png": scene for n, scene in enumerate(scenes.values())}
        write_images(f"sets/a/images/train_{video}", renamed)
        write(f"sets/a/{video}.txt", "\n".join(f"./images/train_{video}/{name}" for name in renamed))
        for name, scene in renamed.items():
            write(f"sets/a/labels/train_{video}/{name[:-4]}.txt", yolo_text(*scene))
    write(
        "configs/a.yaml", "path: ../sets/a\ntrain: day.txt\nval: [/content/a/night.txt]\nnames: [green, red]"
    )
    assert all_boxes(Listing("configs/a.yaml")) == TRUTH


def test_class_folders_with_stray_annotations_stay_classes(colours, clean):
    shutil.copytree(colours, "data")
    write("data/train/red/15.xml", voc_text([("spot", 1, 1, 9, 9)]))
    assert Listing("data").splits == clean
    write("data/meta.json", '{"images": 81,}')
    assert Listing("data").splits == clean


def test_a_box_table_over_the_image_size_limit_is_still_found(monkeypatch):
    names = ["day/0.png", "day/1.png", "night/2.png", "night/3.png"]  # which could pass for class folders
    for name in names:
        save_image(f"data/{name}", np.zeros((20, 20, 3)))
    rows = [f"{name},spot,1,2,9,12" for name in names]
    write("data/boxes.csv", "\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows]))
    expected = all_boxes(Listing("data"))
    with Path("data/boxes.csv").open("a") as table:
        table.write(f"\n{' ' * 1000}" * 200)
    monkeypatch.setitem(storage.fetch.__kwdefaults__, "limit", 2**17)
    assert all_boxes(Listing("data")) == expected
