"""NVIDIA's own compiler accepts the kernel. This needs no GPU or driver."""

import ctypes
import sysconfig
from pathlib import Path

import pytest

from prefetch.transform.backend import DTYPES, LAYOUTS, OutputFormat
from prefetch.transform.cuda.device import COMPILER_OPTIONS, kernel_source

WHEELS = Path(sysconfig.get_path("purelib"), "nvidia")
CUPYS_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_compiles_without_a_warning(dtype, layout, architecture):
    libraries = sorted(WHEELS.glob("cuda_nvrtc/lib/libnvrtc*builtins.so*")) + sorted(
        WHEELS.glob("cuda_nvrtc/lib/libnvrtc.so*")
    )
    if not libraries:
        pytest.skip("nvidia-cuda-nvrtc-cu12 is not installed")
    *_, nvrtc = [ctypes.CDLL(str(path)) for path in libraries]
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    source = kernel_source(OutputFormat(dtype, layout)).encode()
    assert (
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"transform.cu", 0, None, None) == 0
    )
    options = [
        *COMPILER_OPTIONS,
        *CUPYS_OPTIONS,
        f"-arch={architecture}",
        f"-I{WHEELS}/cuda_runtime/include",
    ]
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    assert (status, log.value.decode()) == (0, "")
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    assert size.value > 1000
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
