import os
import shutil
import sys

import pytest

from prefetch import DeviceError
from prefetch.transform.cuda.device import gpu_count
from tests.gpu.double import make_cupy


@pytest.fixture
def double(monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("running kernels on the host needs g++")
    monkeypatch.setitem(sys.modules, "cupy", make_cupy())
    return sys.modules["cupy"]


@pytest.fixture
def hardware():
    try:
        gpu_count()
    except DeviceError as error:
        (pytest.fail if os.environ.get("REQUIRE_GPU") else pytest.skip)(str(error))
    return sys.modules["cupy"]


@pytest.fixture(params=["double", "hardware"])
def cupy(request):
    return request.getfixturevalue(request.param)
