"""The part of a recipe that says what the model sees of an image."""

import dataclasses
from typing import Any

from abreast import settings as s
from abreast.selection import Selection
from abreast.settings import setting
from abreast.tf_settings import TfSettings

Size = tuple[int, int]  # height, width

# Each says how much. Which moves suit the task, the model and the images is left to the defaults.
PRESETS: dict[str, dict[str, Any]] = {
    "auto": {},
    "none": {"augment": "none", "flip": False, "vflip": False, "turns": False, "rotate": 0.0, "jitter": 0.0},
    "light": {"min_crop": 0.7, "jitter": 0.0},
    "medium": {"min_crop": 0.35, "jitter": 0.2},
    "strong": {"min_crop": 0.15, "jitter": 0.4, "rotate": 20.0},
}
WHOLE_FITS = ("squash", "pad")

# Each is off where it is false or "none".
_AUGMENTATIONS = ("augment", "flip", "vflip", "turns", "rotate", "jitter", "transform", "random_dataset")
_WHOLE_FRAME = {"centre": 1.0, "augment": "none", "preprocessing": "none"}
_degrees = s.number("a number of degrees from 0 to 180", lambda x: 0 <= x <= 180)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Viewing(TfSettings, Selection):
    image_size: Size = setting(s.height_and_width, "N|HxW", "the model's input size")
    mean: tuple[float, ...] = setting(s.three_numbers, "R,G,B", "subtracted from pixels scaled to 0-1")
    std: tuple[float, ...] = setting(s.three_positives, "R,G,B", "what pixels are then divided by")
    interpolation: str = setting(s.one_of("bilinear", "bicubic"), "bilinear|bicubic", "resizing filter")
    progressive: bool = setting(s.switch, "", "train on smaller images for two thirds of the run", False)
    fit: str = setting(
        s.one_of("crop", *WHOLE_FITS, "keep"),
        "crop|squash|pad|keep",
        "how an image gets its shape; squash and pad lose no edge",
    )
    centre: float = setting(s.up_to_one, "SHARE", "share of each side that an unaugmented image keeps")

    preset: str = setting(
        s.one_of(*PRESETS), "|".join(PRESETS), "how much to augment; the flags below override it", "auto"
    )
    augment: str = setting(
        s.one_of("crop", "shift", "zoom", "none"), "crop|shift|zoom|none", "how training images are moved"
    )
    min_crop: float = setting(s.up_to_one, "SHARE", "smallest share of the area that a random crop keeps")
    flip: bool = setting(s.switch, "", "mirror half of the training images")
    vflip: bool = setting(s.switch, "", "mirror half of them from top to bottom", False)
    turns: bool = setting(s.switch, "", "turn each by none to three quarter turns", False)
    rotate: float = setting(_degrees, "DEGREES", "rotate each by up to so much, either way", 0.0)
    jitter: float = setting(s.below_one, "SHARE", "most change to brightness, contrast and tint", 0.0)
    transform: str = setting(s.text, "file.py:function", "your own change to each training image", "")
    random_dataset: bool = setting(
        s.switch, "", "DATA is a Dataset with random transforms; else found by trying it", False
    )

    def viewing_conflicts(self) -> dict[str, Any]:
        """Refusals, each with whether it applies."""
        boxes, (height, width) = self.task == "detect", self.image_size
        return {
            "--preprocessing does all the augmenting, and not for boxes. Add --preprocessing none.": (
                self.has_preprocessing and (boxes or self.preset != "auto" or _is_augmented(vars(self)))
            ),
            "--preprocessing shapes images in its own way, not by --fit pad. Add --preprocessing none.": (
                self.has_preprocessing and self.fit == "pad"
            ),
            "--fit keep and --augment zoom are for --task detect.": (
                (self.fit == "keep" or self.augment == "zoom") and not boxes
            ),
            "A detector is scored on whole images: leave out --fit crop and --centre.": (
                boxes and (self.fit == "crop" or self.centre < 1)
            ),
            "A detector keeps an image's shape without padding: use --fit keep in place of --fit pad.": (
                boxes and self.fit == "pad"
            ),
            "Boxes do not follow --turns, --rotate or --transform. For --task detect, leave those out.": (
                boxes and (self.turns or self.rotate or self.transform)
            ),
            "--progressive is not for --task detect.": self.progressive and boxes,
            "--fit pad keeps the whole frame. Leave out --centre.": self.fit == "pad" and self.centre < 1,
            f"--turns needs a square --image-size, not {height}x{width}. Try --flip and --vflip.": (
                self.turns and height != width
            ),
        }

    @property
    def varies(self) -> bool:
        return views_differ(vars(self))

    @property
    def can_be_resident(self) -> bool:
        own_code = self.transform or self.random_dataset
        return not (self.task == "detect" or self.frames or self.has_preprocessing or own_code)

    @property
    def crops(self) -> bool:
        """Whether training cuts its own window out of each image, rather than taking it as it is scored."""
        return self.augment == "crop" or self.task == "detect" or self.has_preprocessing

    @property
    def fits_first(self) -> bool:
        """Whether a training image is brought to the model's size before anything else, and so cached."""
        return not (self.crops or self.transform)

    @property
    def keeps_edges(self) -> bool:
        return self.fit in WHOLE_FITS and self.centre == 1 and self.augment == "none"

    @property
    def blank(self) -> list[int]:
        """The colour where there is no image. It is zero to the model, like its convolutions' padding."""
        return [min(255, max(0, round(255 * level))) for level in self.mean]


def growing_sizes(size: Size) -> list[Size]:
    """For each third of a progressive run. Sides stay multiples of a model's likely stride."""

    def shrunk(side: int, share: float) -> int:
        grain = 32 if side >= 128 else 8
        return min(side, grain * max(1, round(side * share / grain)))

    return [*((shrunk(size[0], share), shrunk(size[1], share)) for share in (0.5, 0.75)), size]


def with_preset(choices: dict[str, Any]) -> dict[str, Any]:
    """With what a preset, a whole-frame fit or the user's own augmentation implies, where nothing is said."""
    preset = choices.get("preset", "auto")
    implied = dict(PRESETS[preset])
    if choices.get("task") in ("detect", "regress"):  # neither a box nor a pose would turn with its image
        implied.pop("rotate", None)
    if choices.get("transform") or choices.get("random_dataset"):  # which has chosen the window already
        implied |= {"centre": 1.0, "preprocessing": "none"} | (PRESETS["none"] if preset == "auto" else {})
    if choices.get("random_dataset"):
        implied["views"] = 0
    if choices.get("fit") in WHOLE_FITS:
        implied |= _WHOLE_FRAME
    return implied | choices


def without_overruled(stored: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A stored recipe spells out every setting, which would leave a new preset or fit nothing to decide."""
    overruled: set[str] = set()
    if "preset" in changes:
        overruled.update(PRESETS[stored.get("preset", "auto")], PRESETS[changes["preset"]])
    if changes.get("fit") in WHOLE_FITS:
        overruled.update(_WHOLE_FRAME)
    if "data" in changes:
        overruled.add("random_dataset")
    return {name: value for name, value in stored.items() if name not in overruled}


def views_differ(choices: dict[str, Any]) -> bool:
    """Whether augmentation can make two of one image."""
    return _is_augmented(choices) or choices.get("preprocessing", "none") not in ("none", "lenet")


def _is_augmented(choices: dict[str, Any]) -> bool:
    return any(choices.get(name) and choices[name] != "none" for name in _AUGMENTATIONS)
