"""The real photos that the benchmarks run on."""

import os
import tarfile
from pathlib import Path

from abreast.hardware.cache_folder import cache_folder

ARCHIVES = {
    "flower_photos": "flower_photos.tar",
    "cifar10/train": "cifar10_train.tar.gz",
    "cifar10/test": "cifar10_test.tar.gz",
    "raccoon": "raccoon.tar",
}


def sample_folder(name: str) -> Path:
    """An image folder, unpacked once from the archives in $ABREAST_SHARED/data, or else in ../shared/data."""
    root = cache_folder("benchmarks")
    if not (root / name).exists():
        archive = Path(os.environ.get("ABREAST_SHARED", "../shared"), "data", ARCHIVES[name])
        if not archive.exists():
            raise SystemExit(f"{archive} is missing. See docs/speed.md for the data that is needed.")
        with tarfile.open(archive) as tar:
            tar.extractall(root, filter="data")
    return root / name
