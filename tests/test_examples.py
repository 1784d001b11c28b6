import os
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tests.support import ROOT, eventually

ENVIRONMENT = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
TORCHRUN = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d"
TORCHRUN += " --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"


def start(example, *arguments, launcher="", **environment):
    command = [sys.executable, *launcher.split(), ROOT / "examples" / example, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | ENVIRONMENT | environment, **pipes)


def output(process):
    out, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return out


def test_the_numpy_trainer_learns():
    assert float(output(start("numpy_trainer.py")).split()[1]) > 0.93


def test_two_ranks_learn_and_end_alike_after_being_killed_in_mid_epoch(tmp_path):
    whole, broken = tmp_path / "whole.pt", tmp_path / "broken.pt"
    words = output(start("classifier.py", "--checkpoint", whole, launcher=TORCHRUN)).split()
    assert float(words[1]) > 0.95
    assert int(words[3]) == round(0.2 * 1797)

    job = start("classifier.py", "--checkpoint", broken, "--step-seconds", 0.02, launcher=TORCHRUN)
    assert eventually(lambda: broken.exists() and torch.load(broken)["loader"]["epoch"], 120)
    for process in [*psutil.Process(job.pid).children(recursive=True), job]:
        process.send_signal(signal.SIGKILL)
    job.communicate()
    state = torch.load(broken)["loader"]
    assert state["epoch"] < 11
    assert 0 < state["position"] < state["records"] - 32

    output(start("classifier.py", "--checkpoint", broken, launcher=TORCHRUN))
    torch.testing.assert_close(torch.load(broken)["net"], torch.load(whole)["net"], rtol=0, atol=0)


def with_pillow(path):
    image = Image.open(path).convert("RGB")
    width, height = (256 * side // min(image.size) for side in image.size)
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    pixels = np.asarray(image.resize((width, height), Image.BILINEAR))[top:, left:][:224, :224]
    return ((pixels / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).astype(np.float32)


def test_a_pretrained_resnet_predicts_what_it_does_after_pillow(shared):
    from transformers import AutoModelForImageClassification

    try:
        model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    job = start("evaluate.py", shared / "photos", "--no-label")
    paths = sorted(path for path in (shared / "photos").iterdir() if path.suffix == ".JPEG")
    with torch.no_grad():
        batches = (
            torch.from_numpy(np.stack([*map(with_pillow, paths)])).permute(0, 3, 1, 2).split(20)
        )
        expected = torch.cat([model(batch).logits.argmax(1) for batch in batches]).numpy()
    ours = np.array([int(line.split("\t")[1]) for line in output(job).splitlines()])
    print(f"{np.sum(ours == expected)} of {len(ours)} alike")
    assert np.mean(ours == expected) >= 0.99
    assert np.mean(ours == 5 * np.arange(200)) > 0.7
