"""All items of a data set as a few flat arrays, held once for all replicas.

Python objects would cost ten times the memory, and each process would need its own copy of them.
"""

import zlib
from array import array
from collections.abc import Iterable

import numpy as np

from abreast.data.fetch import fetch
from abreast.data.item import Item, Packing, Place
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


class Index:
    def __init__(self, items: Iterable[Item]) -> None:
        texts, edges, numbers = bytearray(), array("q", [0]), array("q")
        labels: dict[str, int] = {}
        last_file, file_number = None, 0
        self.datasets: set[str] = set()  # of the user's own, which each replica must open for itself
        for name, (file, offset, size, packing, checksum), label, split, key, _ in items:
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
            label_number = labels.setdefault(label, len(labels))
            numbers.extend((label_number, split, _hash(key), name_number))
            numbers.extend((file_number, offset, size, packing << 32 | checksum))
        self.label_names = tuple(labels)
        self._texts = Texts(texts, edges)
        self._numbers = SharedArray.of(np.frombuffer(numbers, np.int64).reshape(-1, 8))

    def __len__(self) -> int:
        return len(self._numbers.array)

    @property
    def labels(self) -> np.typing.NDArray[np.int64]:
        """Positions in `label_names`."""
        return self._numbers.array[:, 0]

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
