"""Listing a source: its usable items, with targets or to predict on, and a report of the rest."""

import dataclasses
import itertools
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from abreast.config.errors import InputError
from abreast.config.sections import DataConfig
from abreast.data.item import Item, Location
from abreast.data.labels import LabelType, LabelTypes
from abreast.data.layout import is_image
from abreast.data.passwords import without_passwords
from abreast.data.paths import DataPath
from abreast.data.problems import check_corrupt_count
from abreast.data.provenance import Provenance
from abreast.data.sources import databases
from abreast.data.sources.context import ReadContext
from abreast.data.sources.dispatch import is_container, read_source
from abreast.data.sources.file_tree import list_files
from abreast.data.sources.without_suffix import images_without_suffix
from abreast.data.storage import is_remote
from abreast.data.video import is_video
from abreast.runs.events import Event, EventSink, Note, Preparing, Problem


def usable_items(
    config: DataConfig,
    label_types: LabelTypes,
    role: str,
    emit: EventSink,
    strict: bool,
    provenance: Provenance | None = None,
) -> Iterator[Item]:
    """Yields the items of DATA, or of `--val` if `role` is "val", without corrupt and unlabelled ones.

    Unless `strict`, any number of corrupt images is accepted as long as one is left.
    """
    location = config.val if role == "val" else config.source
    source = without_passwords(location)
    pattern = _group_pattern(config.group_by)
    if pattern:  # the source must not take it for the name of a column
        config = dataclasses.replace(config, group_by="")
    context = ReadContext(
        config, label_types, without_repeated_notes(emit), provenance=provenance or Provenance()
    )
    items = _of_one_label_type(read_source(location, context, role), source, context)
    if pattern:
        items = _grouped(items, pattern)

    expected = context.expected
    corrupt: list[Problem] = []
    unlabelled: list[Problem] = []
    count = 0
    next_report = time.monotonic() + 1
    for count, item in enumerate(items, 1):
        if item.error:
            corrupt.append(Problem(item.name, item.error))
        elif item.target:
            yield item
        else:
            noun = "class" if expected.one_class_per_image and item.target == "" else "target"
            unlabelled.append(Problem(item.name, f"it has no {noun}", "unlabelled"))
        if not count % 64 and time.monotonic() > next_report:
            next_report = time.monotonic() + 0.25
            emit(Preparing(f"listing {expected.sample_noun}s", count))
    if corrupt and (strict or len(corrupt) == count):
        check_corrupt_count(len(corrupt), count, corrupt[0])
    if len(corrupt) + len(unlabelled) == count:
        what = f"{len(unlabelled):,} images, but none has {expected.noun}" if unlabelled else "no images"
        raise InputError(f"{source} holds {what}. Give {expected.expected_sources}.")
    for problem in itertools.chain(corrupt, unlabelled):
        emit(problem)


def _of_one_label_type(items: Iterable[Item], source: str, context: ReadContext) -> Iterator[Item]:
    """Gives all items the requested label type, or else that of the first one which has a target."""
    items = iter(items)
    for first in items:
        if first.error or first.target == "":
            yield first
            continue
        label_type = context.requested or context.label_types.of(first.target)
        rest = _converted(itertools.chain([first], items), label_type, source, context)
        yield from label_type.finalize(rest, source, context)


def _converted(
    items: Iterable[Item], label_type: LabelType, source: str, context: ReadContext
) -> Iterator[Item]:
    """Converts plain labels, such as folder names, to the label type, and refuses targets of other types."""
    task, remedy = label_type.task, label_type.expected_sources
    parse_text = label_type.text_parser(context.config)
    for item in items:
        if isinstance(item.target, label_type.target_type) or item.error or item.target == "":
            yield item
        elif parse_text and isinstance(item.target, str):
            try:
                yield item._replace(target=parse_text(item.target))
            except ValueError as error:
                raise InputError(f"{item.name}: {error}. To {task}, give {remedy}.") from None
        else:
            raise InputError(
                f"{item.name} has {context.label_types.of(item.target).noun}, and to {task} all of {source} "
                f"must have {label_type.noun}. Give {remedy}."
            )


def _group_pattern(group_by: str) -> re.Pattern[str] | None:
    """Returns the regular expression of `--group-by /PATTERN/`, or None if the flag names a column."""
    if not re.fullmatch("/.+/", group_by):
        return None
    try:
        return re.compile(group_by[1:-1])
    except (re.error, RecursionError, OverflowError) as error:
        raise InputError(f"--group-by {group_by} is no regular expression: {error}.") from None


def _grouped(items: Iterable[Item], pattern: re.Pattern[str]) -> Iterator[Item]:
    """Keys each item by the first match in its file name, else by the last match in its path.

    If the pattern has capturing groups, only those count.
    """
    for item in items:
        if item.error:
            yield item
            continue
        matches = pattern.findall(item.name.rpartition("/")[2])[:1] or pattern.findall(item.name)[-1:]
        if not (matches and any(matches[0])):
            raise InputError(
                f"--group-by /{pattern.pattern}/ matches nothing in {item.name}, so it has no group."
            )
        yield item._replace(key=str(matches[0]))


def without_repeated_notes(emit: EventSink) -> EventSink:
    """Drops notes that have been emitted before, since every shard of a source gives the same ones."""
    seen: set[Note] = set()

    def emit_once(event: Event) -> None:
        if isinstance(event, Note):
            if event in seen:
                return
            seen.add(event)
        emit(event)

    return emit_once


def unlabelled_items(
    paths: Sequence[str], config: DataConfig, label_types: LabelTypes, emit: EventSink
) -> Iterator[Item]:
    """Yields the images to predict on, from files, folders and tables, one at a time and in the order given.

    `config` says how tables are read. Images that are known to be corrupt are reported and left out.
    """
    if config.query and not any(map(databases.is_database, paths)):
        raise InputError("--query needs a database, such as sqlite:///meta.db, and none is given.")
    database_configs = {
        path: databases.with_query_rows(dataclasses.replace(config, source=path))
        for path in filter(databases.is_database, paths)
    }

    def items_of(path: str, emit: EventSink) -> Iterator[Item]:
        items = _items_at(path, database_configs.get(path, config), label_types, emit)
        if (first := next(items, None)) is None:
            raise InputError(f"{without_passwords(path)} holds no images.")
        return itertools.chain([first], items)

    # A typo in the last path must not come to light only after hours of work on the first.
    for path in paths[1:]:
        items_of(path, lambda _: None)
    for path in paths:
        for item in items_of(path, emit):
            if item.error:
                emit(Problem(item.name, item.error))
            else:
                yield item


def first_videos(paths: Sequence[str]) -> list[str]:
    """Returns the `paths` that are videos, and the first video of each folder that stands for its videos."""
    # A folder of extracted frames is often named after their video.
    files = (
        path if found.is_file() else next(_images_in(path, lambda _: None), "")
        for path in paths
        if (found := DataPath.of(path)).is_file() or found.is_dir()
    )
    return list(filter(is_video, files))


def _images_in(folder: str, emit: EventSink) -> Iterator[str]:
    """Yields the images as they are listed, and those without a suffix last.

    Videos count only in a folder without images, since a few among photos would take nearly all of the time.
    """

    def spelt(inside: str) -> str:
        """A local path stays relative if the user's was."""
        return (DataPath.of(folder) / inside).location if is_remote(folder) else str(Path(folder, inside))

    others, has_images = [], False
    for inside in list_files(folder):
        if is_image(inside):
            has_images = True
            yield spelt(inside)
        else:
            others.append(spelt(inside))
    for image in images_without_suffix(others, Location):
        has_images = True
        yield image
    videos = list(filter(is_video, others))
    if not has_images:
        yield from videos
    elif videos:
        emit(Note(f"Videos among images, such as {videos[0]}, are left out. Name them to predict on them."))


def _items_at(path: str, config: DataConfig, label_types: LabelTypes, emit: EventSink) -> Iterator[Item]:
    found = DataPath.of(path)
    if not found.is_file() and found.is_dir():
        return (Item(file, Location(file)) for file in _images_in(path, emit))
    if not (found.is_file() or os.path.exists(path) or databases.is_database(path)):
        raise InputError(
            f"{path} does not exist. Give images or videos, folders of them, or tables that list them."
        )
    if is_video(path) or not is_container(path):
        return iter([Item(path, Location(path))])
    items = read_source(
        path, ReadContext(dataclasses.replace(config, task=""), label_types, emit, labelled=False)
    )
    label_type = label_types.requested(config)
    if not (label_type and label_type.has_row_per_object):
        return items
    return (next(rows) for _, rows in itertools.groupby(items, lambda item: item.key or item.name))
