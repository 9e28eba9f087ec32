"""Data sets as users write them, for `abreast train own_datasets.py:NAME`. $IMAGES is an image folder."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image


class Folder(torch.utils.data.Dataset):
    classes = ("blue", "green", "red")

    def __init__(self, split, convert=lambda image: image):
        print("scanning", split)
        self._paths, self._convert = sorted(Path(os.environ["IMAGES"], split).rglob("*.png")), convert

    def __len__(self):
        return len(self._paths)

    def __getitem__(self, position):
        path = self._paths[position]
        return self._convert(Image.open(path)), torch.tensor(self.classes.index(path.parent.name))


def as_tensor(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255


def pair():
    return Folder("train"), Folder("val", np.array)


def tensors():
    return {"train": Folder("train", as_tensor), "test": Folder("val", as_tensor)}


def image_folders():
    from torchvision.datasets import ImageFolder

    return tuple(ImageFolder(Path(os.environ["IMAGES"], split)) for split in ("train", "val"))


def split_at_random():
    return tuple(torch.utils.data.random_split(Folder("train"), [0.75, 0.25]))


def slow_to_list():
    time.sleep(10 * ("abreast.engine.duties" not in sys.modules))
    return pair()


def normalised():
    return Folder("train", lambda image: as_tensor(image) - 0.5)


def randomised():
    return Folder("train", lambda image: as_tensor(image) * torch.rand(()))


def endless():
    return iter(Folder("train"))
