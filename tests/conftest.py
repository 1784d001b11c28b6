import os
from pathlib import Path

import numpy as np
import pytest

from tests.support import encoded_datum, photo, raw_lmdb, save_image, write_lmdb

SHARED = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def _isolated(tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PREFETCH_", "RANK", "WORLD_", "LOCAL_", "SLURM_", "OMPI_", "PMI_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PREFETCH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the shared data is not beside this checkout")
    return SHARED


@pytest.fixture(scope="session")
def pixels():
    """53 random records of 3x20x23."""
    return np.random.default_rng(0).integers(0, 256, (53, 3, 20, 23), np.uint8)


@pytest.fixture(scope="session")
def database(tmp_path_factory, pixels):
    """`pixels` as raw Datums, each labelled with its number."""
    return raw_lmdb(tmp_path_factory.mktemp("raw") / "db", pixels)


@pytest.fixture(scope="session")
def jpegs():
    """24 JPEGs of several sizes and subsamplings, the last of them grey."""
    rng = np.random.default_rng(1)
    images = [photo(rng, *rng.integers(120, 300, 2)) for _ in range(24)]
    images[-1] = images[-1][..., 0]
    return [save_image(image, quality=92, subsampling=i % 3) for i, image in enumerate(images)]


@pytest.fixture(scope="session")
def jpeg_database(tmp_path_factory, jpegs):
    records = [encoded_datum(data, label) for label, data in enumerate(jpegs)]
    return write_lmdb(tmp_path_factory.mktemp("jpeg") / "db", records)
