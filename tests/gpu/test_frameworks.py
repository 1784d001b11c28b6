"""Hand-off to the real PyTorch and JAX, on a real GPU."""

import numpy as np
import pytest

from prefetch import DataLayer, Transform
from tests.support import stream

CROP = Transform(crop_size=16, mirror=True)


@pytest.mark.parametrize("side_stream", [False, True])
def test_a_slow_pytorch_stream_reads_every_batch_intact(hardware, database, side_stream):
    torch = pytest.importorskip("torch")
    copies = []
    with (
        DataLayer(database, 8, CROP, device="cuda") as layer,
        torch.cuda.stream(torch.cuda.Stream() if side_stream else None),
    ):
        for _ in range(1500):
            data, _ = layer.forward()
            tensor = torch.from_dlpack(data)
            assert tensor.data_ptr() == data.data.ptr
            torch.cuda._sleep(1_000_000)
            copies.append(tensor.clone())
        torch.cuda.synchronize()
    assert np.array_equal(torch.cat(copies).cpu().numpy(), stream(database, 8, CROP, steps=1500)[0])


def test_a_slow_jax_step_reads_every_batch_intact(hardware, database):
    jax = pytest.importorskip("jax")

    @jax.jit
    def step(data, square):
        delay = jax.lax.fori_loop(0, 20, lambda _, m: m @ m, square)
        return data + delay[0, 1]

    square = jax.numpy.eye(1024)
    with DataLayer(database, 8, CROP, device="cuda") as layer:
        results = [step(jax.numpy.from_dlpack(layer.forward().data), square) for _ in range(600)]
    assert np.array_equal(np.concatenate(results), stream(database, 8, CROP, steps=600)[0])
