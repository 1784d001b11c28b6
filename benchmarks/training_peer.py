"""Time torchvision's DataLoader on the full recipe, with two workers. Prints JSON.

python benchmarks/training_peer.py FOLDER tensor|pillow
"""

import json
import sys
from pathlib import Path

import torch
from torch.utils.data import ConcatDataset, DataLoader, default_collate
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import InterpolationMode, v2

sys.path.insert(0, str(Path(__file__).parents[2] / "shared" / "bench"))
from peers import MEAN, STD, images_per_second

folder, kind = sys.argv[1:]
steps = [
    v2.RandomResizedCrop(224),
    v2.RandomHorizontalFlip(),
    v2.TrivialAugmentWide(interpolation=InterpolationMode.BILINEAR),
    *([v2.PILToTensor()] if kind == "pillow" else []),
    v2.ToDtype(torch.float32),
    v2.Normalize(MEAN.tolist(), STD.tolist(), inplace=True),
    v2.RandomErasing(0.1, inplace=True),
]
reader = {"loader": lambda path: decode_image(path, "RGB")} if kind == "tensor" else {}
dataset, mixup = (
    ImageFolder(folder, v2.Compose(steps), **reader),
    v2.MixUp(alpha=0.2, num_classes=1000),
)
loader = DataLoader(
    ConcatDataset([dataset] * 20), 64, shuffle=True, num_workers=2, drop_last=True,
    collate_fn=lambda samples: mixup(*default_collate(samples)),
)  # fmt: skip
rate = images_per_second((data.shape for data, _ in loader), (64, 3, 224, 224), 4)
print(json.dumps({"images_per_s": round(rate)}))
