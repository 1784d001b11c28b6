"""The GPU targets: `train` beside PyTorch and DALI, `raw256`, the device cache, and the kernel.

    python benchmarks/gpu.py DATA

Needs a GPU, CuPy and torchvision; DALI is timed if it is installed.
"""

import importlib.util
import itertools
import os
import statistics
import sys
import time
from pathlib import Path

import cupy
import torch
from product import NORMALISE, open_layer, warm_up
from torch.utils.data import DataLoader
from torchvision.io import decode_jpeg, read_file
from torchvision.transforms import v2

from prefetch import DataLayer, Transform, open_source

BATCH, SECONDS, ROUNDS = 256, 3, 5
CORES = len(os.sched_getaffinity(0))
AUGMENT = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])


def per_second(batches):
    """Count images until the GPU has finished them."""
    for _ in itertools.islice(batches, 20):
        pass
    torch.cuda.synchronize()
    start, images = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        images += next(batches)
    torch.cuda.synchronize()
    return images / (time.perf_counter() - start)


def ours(workload, data, **settings):
    with open_layer(workload, data, batch_size=BATCH, device="cuda", **settings) as layer:
        warm_up(layer)
        while True:
            yield len(torch.from_dlpack(layer.forward().data))


def normalised(images):
    mean, std = (
        torch.tensor(NORMALISE[name], device="cuda").view(3, 1, 1)
        for name in ("mean_value", "std_value")
    )
    return images.float().sub_(mean).div_(std)


class Files:
    def __init__(self, data, decode):
        self.paths, self.decode = sorted(map(str, (data / "folder").rglob("*.jpg"))), decode

    def __len__(self):
        return 1000 * len(self.paths)

    def __getitem__(self, i):
        contents = read_file(self.paths[i % len(self.paths)])
        return AUGMENT(decode_jpeg(contents, mode="RGB")) if self.decode else contents


def data_loader(data):
    for images in DataLoader(Files(data, True), BATCH, True, num_workers=CORES, pin_memory=True):
        yield len(normalised(images.cuda(non_blocking=True)))


def torchvision_gpu_decoder(data):
    for files in DataLoader(Files(data, False), BATCH, True, num_workers=2, collate_fn=list):
        images = decode_jpeg(files, mode="RGB", device="cuda")
        yield len(normalised(torch.stack([AUGMENT(image) for image in images])))


def dali_mixed(data):
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=0)
    def graph():
        files, _ = fn.readers.caffe(path=str(data / "encoded_lmdb"), random_shuffle=True)
        images = fn.decoders.image_random_crop(files, device="mixed", random_area=[0.08, 1.0])
        mean, std = NORMALISE["mean_value"], NORMALISE["std_value"]
        return fn.crop_mirror_normalize(
            fn.resize(images, size=[224, 224]), mean=mean, std=std, mirror=fn.random.coin_flip()
        )

    pipe = graph()
    while True:
        yield len(pipe.run()[0])


def kernel_share_of_bandwidth(data):
    """Bytes moved from a device cache in large batches, against a plain copy on the same card."""
    source = open_source(data / "raw256_lmdb")
    transform = Transform(crop_size=227, mirror=True, mean_value=[104, 117, 123])
    with DataLayer(
        source, 2048, transform, device="cuda", device_cache=1 << 30, precache=True
    ) as layer:
        moved = per_second(len(layer.forward().data) for _ in itertools.count()) * 3 * 227 * 227 * 5
    one, other = torch.empty((2, 1 << 30), dtype=torch.uint8, device="cuda")

    def copies():
        while True:
            one.copy_(other)
            torch.cuda.synchronize()
            yield 2 * len(one)

    return moved / per_second(copies())


def main(data):
    runs = {
        "train": lambda: ours("train", data),
        "train, DataLoader": lambda: data_loader(data),
        "train, torchvision's GPU decoder": lambda: torchvision_gpu_decoder(data),
        "raw256": lambda: ours("raw256", data),
        "raw256, device cache, float16": lambda: ours(
            "raw256", data, device_cache=1 << 30, dtype="float16"
        ),
    }
    if importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.dali"):
        runs["train, DALI mixed"] = lambda: dali_mixed(data)
    rounds = [{name: per_second(run()) for name, run in runs.items()} for _ in range(ROUNDS)]
    print(f"{torch.cuda.get_device_name()}, {CORES} cores, CuPy {cupy.__version__}")
    rates = {name: statistics.median(each[name] for each in rounds) for name in runs}
    for name, rate in rates.items():
        print(f"{name}: {rate:,.0f} images/s")
    pytorch = max(rates["train, DataLoader"], rates["train, torchvision's GPU decoder"])
    for name, found, target in (
        ("train over the best PyTorch pipeline", rates["train"] / pytorch, 2),
        ("raw256", rates["raw256"], 150_000),
        ("device cache", rates["raw256, device cache, float16"], 1_000_000),
        ("kernel's share of a plain copy's bandwidth", kernel_share_of_bandwidth(data), 0.5),
    ):
        print(f"{name}: {found:,.2f}, {'meets' if found >= target else 'MISSES'} {target:,}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
