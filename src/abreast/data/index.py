"""All items of a data set as a few flat arrays, held once for all replicas.

Python objects would cost ten times the memory, and each process would need its own copy of them.
"""

import itertools
import zlib
from array import array
from collections.abc import Iterable

import numpy as np

from abreast.data.fetch import fetch
from abreast.data.item import Boxes, Item, Packing, Place, Tags, Values, task_of
from abreast.hardware.shared_memory import SharedArray

_AS_BYTES = ("utf-8", "surrogateescape")  # a file's name need not be text


class Texts:
    """Strings packed end to end."""

    def __init__(self, packed: bytearray, edges: "array[int]") -> None:
        self._packed = SharedArray.of(np.frombuffer(packed, np.uint8))
        self._edges = SharedArray.of(np.frombuffer(edges, np.int64))

    def __getitem__(self, number: int) -> str:
        start, stop = self._edges.array[number : number + 2].tolist()
        return self._packed.array[start:stop].tobytes().decode(*_AS_BYTES)


class _Records:
    def __init__(self, labels: dict[str, int]) -> None:
        self._labels, self._rows = labels, itertools.count()
        self._last_declared: tuple[str, ...] = ()
        self.numbers, self.sizes = array("d"), array("d")
        self.declared: dict[str, None] = {}

    def add(self, target: Tags | Values | Boxes) -> None:
        row, labels = next(self._rows), self._labels
        if not isinstance(target, Boxes):
            for name, value in (target.marks if isinstance(target, Tags) else target).items():
                self.numbers.extend((row, labels.setdefault(name, len(labels)), value))
            return
        if target.classes is not self._last_declared:
            self._last_declared = target.classes
            self.declared |= dict.fromkeys(target.classes)
        self.sizes.extend(target.size or (0, 0))
        for label, corners, crowd in target.boxes:
            self.numbers.extend((row, labels.setdefault(label, len(labels)), *corners, crowd))


class Index:
    def __init__(self, items: Iterable[Item]) -> None:
        """All must have the same kind of target."""
        texts, edges, numbers = bytearray(), array("q", [0]), array("q")
        labels: dict[str, int] = {}
        records = _Records(labels)
        last_file, file_number = None, 0
        self.task = "classify"
        self.datasets: set[str] = set()  # of the user's own, which each replica must open for itself
        for name, (file, offset, size, packing, checksum), target, split, key, _ in items:
            if file != last_file:
                last_file, file_number = file, len(edges) - 1
                texts += file.encode(*_AS_BYTES)
                edges.append(len(texts))
                if packing == Packing.ASKED:
                    self.datasets.add(file)
            if name != file:
                texts += name.encode(*_AS_BYTES)
                edges.append(len(texts))
            name_number = file_number if name == file else len(edges) - 2
            if isinstance(target, str):
                label_number: int = labels.setdefault(target, len(labels))
            else:
                self.task, label_number = task_of(target), isinstance(target, Tags) and target.lists_all
                records.add(target)
            numbers.extend((label_number, split, _hash(key), name_number))
            numbers.extend((file_number, offset, size, packing << 32 | checksum))
        self.label_names, self.declared_classes = tuple(labels), tuple(records.declared)
        self._texts = Texts(texts, edges)
        self._numbers = SharedArray.of(np.frombuffer(numbers, np.int64).reshape(-1, 8))
        width = 7 if self.task == "detect" else 3
        self._records = SharedArray.of(np.frombuffer(records.numbers, np.float64).reshape(-1, width))
        self._sizes = SharedArray.of(np.frombuffer(records.sizes, np.float64).reshape(-1, 2))

    def __len__(self) -> int:
        return len(self._numbers.array)

    @property
    def labels(self) -> np.typing.NDArray[np.int64]:
        """Positions in `label_names`, where each image has a class. With tags, their `lists_all`."""
        return self._numbers.array[:, 0]

    @property
    def records(self) -> np.typing.NDArray[np.float64]:
        """One for each value, tag or box: its row, its position in `label_names`, and its own numbers."""
        return self._records.array

    @property
    def sizes(self) -> np.typing.NDArray[np.float64]:
        """Upright heights and widths, where the images have boxes."""
        return self._sizes.array

    @property
    def splits(self) -> np.typing.NDArray[np.int64]:
        return self._numbers.array[:, 1]

    @property
    def keys(self) -> np.typing.NDArray[np.int64]:
        return self._numbers.array[:, 2]

    def name(self, row: int) -> str:
        return self._texts[self._numbers.array[row, 3]]

    def read(self, row: int) -> bytes:
        """An image's encoded bytes."""
        return fetch(self.place(row))

    def place(self, row: int) -> Place:
        file, offset, size, packed = self._numbers.array[row, 4:].tolist()
        return Place(self._texts[file], offset, size, Packing(packed >> 32), packed & 0xFFFFFFFF)


def _hash(key: str) -> int:
    """63 bits, so that millions of keys do not collide, at a fraction of a cryptographic hash's cost."""
    encoded = key.encode(*_AS_BYTES)
    return zlib.crc32(encoded) << 31 ^ zlib.crc32(encoded[::-1])
