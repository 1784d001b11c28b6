"""A small dataset of drawn shapes, for trying the package with no input."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 64}


def draw_shapes(root: Path, count: int, seed: int = 0) -> None:
    """Fill a folder for each kind of shape with JPEGs of about the size of ImageNet's."""
    generator = np.random.default_rng(seed)
    for number in range(count):
        name, corners = list(_CORNERS.items())[number % len(_CORNERS)]
        width, height = generator.permutation([500, 375]).tolist()
        backdrop = Image.fromarray(generator.integers(0, 128, (3, 3, 3), np.uint8))
        picture = backdrop.resize((width, height), Image.Resampling.BICUBIC)
        x, y = generator.uniform(0.4, 0.6, 2) * (width, height)
        colour = tuple(generator.integers(128, 256, 3).tolist())
        circle, turn = (x, y, generator.uniform(90, 150)), generator.uniform(0, 360)
        ImageDraw.Draw(picture).regular_polygon(circle, corners, turn, colour)
        (root / name).mkdir(parents=True, exist_ok=True)
        picture.save(root / name / f"{number:04d}.jpg", quality=95)
