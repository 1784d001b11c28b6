"""Time FFCV on `train` from a file of raw pixels, the rival of our cache. Needs FFCV's Python.

python benchmarks/ffcv_raw.py PEERS_PY DATA [--threads N] [--seconds S]
"""

import importlib
import sys
from pathlib import Path

import cv2


def write_raw_beton(beton, folder, writer, field, _rgb_image):
    files = peers.image_files(folder)

    class Pixels:
        def __len__(self):
            return len(files)

        def __getitem__(self, i):
            return (cv2.imread(files[i], cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION),)

    writer(str(beton), {"image": field(write_mode="raw")}, num_workers=1).from_indexed_dataset(
        Pixels()
    )


script, data = Path(sys.argv[1]), Path(sys.argv[2])
sys.path.insert(0, str(script.parent))
peers = importlib.import_module(script.stem)
alias = data / "folder_raw"  # FFCV's file is named after its folder
if not alias.exists():
    alias.symlink_to("folder")
peers.WORKLOADS["train"] = (64, 224, alias.name, "encoded_lmdb")
peers.write_beton = write_raw_beton
sys.argv[1:2] = ["ffcv", "train"]
peers.main()
