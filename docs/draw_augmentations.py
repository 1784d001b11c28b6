"""Draw augmentations.png: python docs/draw_augmentations.py."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from prefetch import DataLayer, Transform

SIDE, STEP = 112, 120
SHOWN = {
    "original": {},
    "random_resized_crop": {"random_resized_crop": SIDE, "crop_area": (0.3, 0.4)},
    "vertical_flip_prob": {"vertical_flip_prob": 1},
    "rotate": {"rotate": (25, 25), "augment_interpolation": "bilinear"},
    "shear": {"shear": (20, 20), "augment_interpolation": "bilinear"},
    "brightness": {"brightness": (0.5, 0.5)},
    "contrast": {"contrast": (1.9, 1.9)},
    "hue": {"hue": (0.3, 0.3)},
    "grayscale_prob": {"grayscale_prob": 1},
    "blur_prob": {"blur_prob": 1, "blur_sigma": 2},
    "solarize_prob": {"solarize_prob": 1},
    "erase_prob": {"erase_prob": 1, "erase_area": 0.2},
    "mixup_alpha": {"mixup_alpha": 50, "num_classes": 2},
    "cutmix_alpha": {"cutmix_alpha": 50, "num_classes": 2},
}


def scene(sky, wall):
    """Return a house under a sun."""
    picture = Image.new("RGB", (448, 448), sky)
    pen = ImageDraw.Draw(picture)
    pen.rectangle((0, 330, 448, 448), "seagreen")
    pen.ellipse((320, 30, 410, 120), "gold")
    pen.rectangle((90, 200, 280, 370), wall)
    pen.polygon([(65, 200), (185, 90), (305, 200)], "firebrick")
    pen.rectangle((120, 270, 170, 370), "saddlebrown")
    return np.asarray(picture.resize((SIDE, SIDE), Image.Resampling.LANCZOS))


pair = np.stack([scene("skyblue", "wheat"), scene("navy", "white")[:, ::-1]]), [0, 1]
sheet = Image.new("RGB", (7 * STEP + 8, 2 * (STEP + 16) + 8), "white")
for number, (name, settings) in enumerate(SHOWN.items()):
    form = {"dtype": "uint8", "layout": "NHWC", "shuffle": False}
    with DataLayer(pair, 2, Transform(**settings), **form) as layer:
        x, y = number % 7 * STEP + 8, number // 7 * (STEP + 16) + 8
        sheet.paste(Image.fromarray(layer.forward().data[0]), (x, y))
        ImageDraw.Draw(sheet).text((x, y + SIDE + 3), name, "black")
sheet.save(Path(__file__).with_name("augmentations.png"), optimize=True)
