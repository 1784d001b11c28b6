"""A PyTorch classifier of scikit-learn's digits, which resumes exactly from its last checkpoint.

python examples/classifier.py --checkpoint digits.pt
torchrun --nproc-per-node 2 examples/classifier.py --checkpoint digits.pt
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import distributed, nn

from prefetch import Transform, open_source
from prefetch.torch import Loader

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--checkpoint", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=12)
parser.add_argument("--step-seconds", type=float, default=0, help="to imitate a larger model")
args = parser.parse_args()
if "RANK" in os.environ:
    distributed.init_process_group("gloo")
is_first = not distributed.is_initialized() or distributed.get_rank() == 0

digits = load_digits()
source = open_source(((digits.images * 15).astype(np.uint8), digits.target))
train, test = source.split_off(0.2, by_class=True)
normalise = {"mean_value": 73, "std_value": 90}
augment = Transform(rotate=10, augment_interpolation="bilinear", erase_prob=0.1, **normalise)
train_loader = Loader(train, 16, augment)
test_loader = Loader(test, 64, Transform(**normalise), phase="TEST", shard=True)

torch.manual_seed(0)
net = nn.Sequential(
    nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(),
    nn.Linear(512, 64), nn.ReLU(), nn.Linear(64, 10),
)  # fmt: skip
optimiser = torch.optim.Adam(net.parameters(), 2e-3)
parts = {"net": net, "optimiser": optimiser, "loader": train_loader}
if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint).items():
        parts[name].load_state_dict(state)
model = nn.parallel.DistributedDataParallel(net) if distributed.is_initialized() else net


def save():
    partial = args.checkpoint.with_suffix(".partial")
    torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
    partial.replace(args.checkpoint)


for epoch in range(train_loader.layer.epoch, args.epochs):
    train_loader.set_epoch(epoch)
    for step, (data, label) in enumerate(train_loader):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(data), label).backward()
        optimiser.step()
        time.sleep(args.step_seconds)
        if is_first and step % 10 == 9:
            save()
if is_first:
    save()

counts = torch.zeros(2)
with torch.no_grad():
    for data, label in test_loader:  # each record once, over all ranks
        counts += torch.tensor([(net(data).argmax(1) == label).sum(), len(label)])
if distributed.is_initialized():
    distributed.all_reduce(counts)
    distributed.destroy_process_group()
if is_first:
    print(f"accuracy {counts[0] / counts[1]:.3f} on {counts[1]:.0f} images")
