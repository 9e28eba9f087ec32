"""A contact sheet: training images exactly as the model will get them, a row to a class."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from abreast.data.draws import samples_at
from abreast.data.loader import Loader

MOST_CLASSES = 20
COLUMNS = 8
_SIDE, _GAP, _CAPTION = 128, 4, 20


def contact_sheet(loader: Loader, seed: int) -> bytes:
    """As PNG. Each image is there twice, in two of its views, so that the augmentation shows."""
    dataset = loader.dataset
    train = dataset.train.array
    order, _ = samples_at(seed, len(train), 0, len(train))
    targets = dataset.targets.array[train[order]]
    shown = np.unique(targets)[:MOST_CLASSES]
    cell, row_height = _SIDE + _GAP, _SIDE + _GAP + _CAPTION
    sheet = Image.new("RGB", (COLUMNS * cell + _GAP, len(shown) * row_height + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)
    for line, target in enumerate(shown):
        top = line * row_height + _GAP
        pen.text((_GAP, top), dataset.classes[target].encode(errors="replace").decode()[:100], "black", font)
        samples = order[targets == target][: COLUMNS // 2].repeat(2)
        batch = loader.augmented(samples, np.arange(len(samples)) % 2)
        own = batch.rows == train[samples]  # and not a stand-in for a damaged one
        for column, pixels in enumerate(batch.pixels.numpy()[own]):
            image = Image.fromarray(pixels)
            scale = _SIDE / max(image.size)
            size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
            resized = image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)
            sheet.paste(resized, (column * cell + _GAP, top + _CAPTION))
    encoded = io.BytesIO()
    sheet.save(encoded, "png")
    return encoded.getvalue()
