"""The part of a recipe that says what the model sees of an image."""

import dataclasses
from typing import Any

from abreast import settings as s
from abreast.selection import Selection
from abreast.settings import setting
from abreast.tf_settings import TfSettings

Size = tuple[int, int]  # height, width


@dataclasses.dataclass(frozen=True, kw_only=True)
class Viewing(TfSettings, Selection):
    image_size: Size = setting(s.height_and_width, "N|HxW", "the model's input size")
    mean: tuple[float, ...] = setting(s.three_numbers, "R,G,B", "subtracted from pixels scaled to 0-1")
    std: tuple[float, ...] = setting(s.three_positives, "R,G,B", "what pixels are then divided by")
    interpolation: str = setting(s.one_of("bilinear", "bicubic"), "bilinear|bicubic", "resizing filter")
    fit: str = setting(
        s.one_of("crop", "squash", "keep"), "crop|squash|keep", "how an image gets its shape, or keeps it"
    )
    centre: float = setting(s.up_to_one, "SHARE", "share of each side that an unaugmented image keeps")

    augment: str = setting(
        s.one_of("crop", "shift", "zoom", "none"), "crop|shift|zoom|none", "how training images are moved"
    )
    min_crop: float = setting(s.up_to_one, "SHARE", "smallest share of the area that a random crop keeps")
    flip: bool = setting(s.switch, "", "mirror half of the training images")
    jitter: float = setting(s.below_one, "SHARE", "most change to brightness, contrast and tint", 0.0)

    def viewing_conflicts(self) -> dict[str, Any]:
        """Refusals, each with whether it applies."""
        boxes = self.task == "detect"
        return {
            "--preprocessing does all the augmenting, and not for boxes. Add --preprocessing none.": (
                self.has_preprocessing and (boxes or self.augment != "none" or self.flip or self.jitter)
            ),
            "--fit keep and --augment zoom are for --task detect.": (
                (self.fit == "keep" or self.augment == "zoom") and not boxes
            ),
            "A detector is scored on whole images: leave out --fit crop and --centre.": (
                boxes and (self.fit == "crop" or self.centre < 1)
            ),
        }

    @property
    def varies(self) -> bool:
        return views_differ(vars(self))

    @property
    def can_be_resident(self) -> bool:
        return not (self.task == "detect" or self.frames or self.has_preprocessing)

    @property
    def crops(self) -> bool:
        """Whether training cuts its own window out of each image, rather than taking it as it is scored."""
        return self.augment == "crop" or self.task == "detect" or self.has_preprocessing


def with_preset(choices: dict[str, Any]) -> dict[str, Any]:
    return choices


def views_differ(choices: dict[str, Any]) -> bool:
    """Whether augmentation can make two of one image."""
    is_drawn = choices.get("preprocessing", "none") not in ("none", "lenet")
    return bool(choices["augment"] != "none" or choices["flip"] or choices.get("jitter") or is_drawn)
