"""The part of a recipe that says which images there are, and what is to be learnt from them."""

import dataclasses

from abreast import settings as s
from abreast.settings import setting

TASK_NAMES = ("classify", "tag", "regress", "detect")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Selection:
    data: str = setting(s.text, "DATA", "the images to train on")
    val: str = setting(s.text, "DATA", "the images to validate on; else DATA's own split, or a holdout", "")
    query: str = setting(s.text, "SQL", "the rows to use, where DATA is a database", "")
    val_query: str = setting(s.text, "SQL", "the rows to validate on", "")
    rows: str = setting(s.text, "FILE", "a run's copy of those rows, to use in place of the database", "")
    image_column: str = setting(s.text, "NAME", "a table's column of paths or image bytes", "")
    label_column: str = setting(s.text, "NAME", "its column of classes", "")
    split_column: str = setting(s.text, "NAME", "its column that says train, val or test", "")
    group_by: str = setting(
        s.text,
        "NAME|/PATTERN/",
        "groups that no split may divide: its column, or a part of the file names",
        "",
    )
    tag_separator: str = setting(s.text, "TEXT", "what stands between the tags in one cell; else found", "")
    image_root: str = setting(s.text, "DIR", "what its paths are relative to; else found near the table", "")

    task: str = setting(
        s.one_of(*TASK_NAMES), "|".join(TASK_NAMES), "what the model learns; else as the data is", ""
    )
    targets: tuple[str, ...] = setting(
        s.names, "A,B", "the columns or keys to regress, or to tag by; else all", ()
    )
    angles: tuple[str, ...] = setting(s.names, "A,B", "the targets that wrap round", ())
    angle_unit: str = setting(
        s.one_of("auto", "degrees", "radians"), "auto|degrees|radians", "auto is radians if all fit", "auto"
    )
    label_map: str = setting(s.text, "FILE", "names for the classes in records; else the .pbtxt there", "")
    box_frame: str = setting(
        s.one_of("auto", "upright", "stored"),
        "auto|upright|stored",
        "whether boxes were drawn after EXIF rotation, or before",
        "auto",
    )

    classes: tuple[str, ...] = setting(
        s.names, "A,B", "all the classes, in the model's order; else found", ()
    )
    test_holdout: float = setting(s.below_one, "SHARE", "share set aside, and scored only at the end", 0.0)
    val_frames: int = setting(s.whole(1, 10**6), "N", "a renderer's first frames, to validate on", 256)
    frames: str = setting(s.text, "FILE", "a run's copy of those frames, in place of new ones", "")

    @property
    def wanted_task(self) -> str:
        """Empty if it is left to the data."""
        return self.task or ("regress" if self.targets or self.angles else "")
