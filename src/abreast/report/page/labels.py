"""The page's section on the labels: galleries of likely wrong ones, and of near-duplicates across splits."""

from collections.abc import Iterator
from dataclasses import dataclass

from abreast.config.pixel_format import PixelFormat
from abreast.data.index import Index
from abreast.report.label_text import duplicates_summary, suspects_summary
from abreast.report.page.markup import Markup, aside, left_out, tag, with_code
from abreast.report.page.review import mistake_figure
from abreast.tasks.label_check import LabelCheck, label_text
from abreast.tasks.review import Caption, Missing, Mistake, mistake_at, with_thumbnail

MAX_SUSPECTS = 42
MAX_DUPLICATES = 12


@dataclass(frozen=True)
class LabelGalleries:
    check: LabelCheck
    is_sample: bool  # whether some images were left out, to save time
    suspects: list[Mistake]
    duplicates: list[list[Mistake]]  # in pairs


def label_galleries(check: LabelCheck, is_sample: bool, index: Index, pixels: PixelFormat) -> LabelGalleries:
    def picture(row: int, *remarks: str) -> Mistake:
        return with_thumbnail(mistake_at(index, row, remarks), index, pixels)

    suspects = [
        picture(
            each.row,
            f"labelled {label_text(each.label)}",
            f"likely {label_text(each.likely)}",
            f"{each.split}, score {each.score:.3f}",
        )
        for each in check.suspects[:MAX_SUSPECTS]
    ]
    duplicates = [
        [
            picture(row, ", ".join(filter(None, (image.split, image.label))))
            for row, image in zip(each.rows, each.images, strict=True)
        ]
        for each in check.duplicates[:MAX_DUPLICATES]
    ]
    return LabelGalleries(check, is_sample, suspects, duplicates)


def labels_section(labels: LabelGalleries | Caption | Missing) -> Iterator[Markup]:
    """A `Caption` says why a run of this kind has no galleries."""
    if isinstance(labels, Missing):
        yield left_out(labels.reason)
        return
    if isinstance(labels, Caption):
        yield aside(with_code(labels.text))
        return
    yield tag("p", suspects_summary(labels.check))
    if labels.suspects:
        yield aside("The likeliest wrong labels come first. Further down, more are merely hard images.")
        yield tag("div", map(mistake_figure, labels.suspects), class_="gallery")
    yield tag("p", duplicates_summary(labels.check))
    if labels.duplicates:
        pairs = (tag("div", map(mistake_figure, pair), class_="pair") for pair in labels.duplicates)
        yield tag("div", pairs, class_="gallery of-pairs")
    sample = "This is from a sample of the images. " if labels.is_sample else ""
    yield aside(sample, with_code("`abreast eval RUN --suspects --json` lists all."))
