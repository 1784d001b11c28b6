"""Evaluate a pretrained ImageNet classifier from the Hugging Face hub, or from a folder.

    python examples/evaluate.py SOURCE [--model microsoft/resnet-50] [--no-label]

It prints the accuracy or, without labels, each image's class.
"""

import argparse

import torch
from transformers import AutoModelForImageClassification

from prefetch import recipes
from prefetch.torch import Loader

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source")
parser.add_argument("--model", default="microsoft/resnet-50")
parser.add_argument("--no-label", action="store_true")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForImageClassification.from_pretrained(args.model).eval().to(device)
settings = {"channels_last": True, "pin_memory": device == "cuda", "labels": not args.no_label}
right = 0
with Loader(args.source, 20, recipes.imagenet_val(), **settings) as loader, torch.no_grad():
    for batch in loader:
        predicted = model(batch.data.to(device, non_blocking=True)).logits.argmax(1).cpu()
        if args.no_label:
            for key, number in zip(batch.keys, predicted.tolist(), strict=True):
                print(key, number, model.config.id2label[number], sep="\t")
        else:
            right += (predicted == batch.label).sum().item()
    if not args.no_label:
        print(f"accuracy {right / len(loader.dataset):.3f}")
