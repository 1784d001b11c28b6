import contextlib
import json
import pickle

import numpy as np
import pytest
import torch

from prefetch import ConfigError, DataLayer, Transform, open_source
from prefetch.torch import Loader
from tests.support import ROOT, run_python, stream


def test_the_core_imports_no_framework(database):
    code = "import sys, prefetch; prefetch.DataLayer(sys.argv[1], 2).forward(); print(*sys.modules)"
    modules = set(run_python(code, database).stdout.split())
    assert "prefetch" in modules
    assert not modules & {"torch", "jax", "cupy", "fsspec", "h5py", "tensorflow"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.uint8])
@pytest.mark.parametrize("channels_last", [False, True])
def test_tensors_are_the_layers_batches_and_are_never_overwritten(
    database, pixels, dtype, channels_last
):
    with Loader(database, 5, dtype=dtype, channels_last=channels_last, prefetch=1) as loader:
        held = [(data[1:], label[1:]) for _ in range(8) for data, label in loader]
        assert (len(loader), len(loader.dataset), loader.batch_size) == (10, 53, 5)
    form = torch.channels_last if channels_last else torch.contiguous_format
    for data, label in held:
        assert (data.dtype, label.dtype) == (dtype, torch.int64)
        assert data.is_contiguous(memory_format=form)
        assert np.array_equal(data.float(), pixels[label])


def test_nothing_is_copied(database, monkeypatch):
    arrays, forward = [], DataLayer.forward
    monkeypatch.setattr(DataLayer, "forward", lambda x: arrays.append((b := forward(x)).data) or b)
    with Loader(database, 5, channels_last=True) as loader:
        assert loader.forward().data.data_ptr() == arrays[0].ctypes.data


def test_fields_views_and_padding(database):
    source = open_source(database).zip(weight=np.arange(53.0), name=list(map(str, range(53))))
    with Loader(source, 60, Transform(views=2, crop_size=4), last_batch="pad") as loader:
        (batch,) = (each.to("cpu") for each in loader)
    assert [view.shape for view in batch.data] == [(60, 3, 4, 4)] * 2
    assert torch.equal(batch.weight[batch.valid].long(), batch.index[:53])
    assert batch.keys[0].endswith(batch.name[0])


@pytest.mark.parametrize("shape", [(10, 16, 16), (2, 5, 6), (3, 8, 3), (5,)])
def test_a_tensor_dataset_keeps_its_shape(shape):
    dataset = torch.utils.data.TensorDataset(torch.rand(6, *shape), torch.arange(6), torch.rand(6))
    with Loader(dataset, 6, phase="TEST", fields=["2"]) as loader:
        batch = loader.forward()
    torch.testing.assert_close((*batch, batch["2"]), dataset.tensors)


def test_pinned_batches_live_in_pytorchs_own_storage(database, pixels, monkeypatch, caplog):
    if not torch.cuda.is_available():
        Loader(database, 5, pin_memory=True).close()
        assert "no effect" in caplog.text
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    storages, empty = [], torch.empty

    def pinned(size, dtype, pin_memory):
        assert pin_memory
        storages.append(empty(size, dtype=dtype))
        return storages[-1]

    monkeypatch.setattr(torch, "empty", pinned)
    with Loader(
        database, 50, pin_memory=True, channels_last=True, dtype="bfloat16", last_batch="partial"
    ) as loader:
        batches = list(loader)
    theirs = {each.untyped_storage()._cdata for each in storages}
    assert len({data.untyped_storage()._cdata for data, _ in batches} & theirs) == 2
    assert all(np.array_equal(data.float(), pixels[label]) for data, label in batches)


def test_a_pickled_loader_goes_on_where_it_was(database):
    with Loader.from_prototxt(
        ROOT / "configs/lenet.prototxt", source=database, batch_size=5
    ) as first:
        first.sampler.set_epoch(3)
        first.forward()
        with pickle.loads(pickle.dumps(first)) as second:
            assert torch.equal(first.forward().data, second.forward().data)


def test_ranks_that_appear_later_are_picked_up_or_refused(database, monkeypatch):
    with DataLayer(database, 5) as layer, Loader(database, 5) as loader:
        for name, value in (("is_initialized", True), ("get_rank", 1), ("get_world_size", 2)):
            monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
        assert np.array_equal(loader.forward().index, stream(database, 5)[1])
        assert len(loader) == 5
        with pytest.raises(ConfigError, match="initialised after"):
            iter(layer)
    with pytest.raises(ConfigError, match="nearest setting is last_batch"):
        Loader(database, 5, drop_last=True)


LIGHTNING = """
import json, sys, lightning, torch
from lightning.pytorch.callbacks import ModelCheckpoint
from prefetch.torch import Loader

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), {"train": [], "val": []}
    def training_step(self, batch, _):
        self.seen["train"].append(batch.index.tolist())
        return (self.weight * batch[0]).mean()
    def validation_step(self, batch, _):
        self.seen["val"] += batch.label.tolist()
    def on_validation_start(self):
        self.seen["val"] = []
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)

def fit(epochs, **more):
    keep = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=epochs, logger=False,
        callbacks=keep,
    )
    model = Model()
    trainer.fit(model, Loader(database, 5), Loader(database, 8, phase="TEST", shard=True), **more)
    return trainer.global_rank, model.seen

database, folder = sys.argv[1:]
rank, whole = fit(3)
resumed = [fit(3, ckpt_path=f"{folder}/step={step}.ckpt")[1]["train"] for step in (7, 10)]
json.dump([whole, resumed], open(f"{folder}/{rank}.json", "w"))
"""


def test_lightning_with_two_processes_and_a_resume_in_mid_epoch(database, tmp_path):
    (tmp_path / "fit.py").write_text(LIGHTNING)
    code = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    result = run_python(code, tmp_path / "fit.py", database, tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert sorted(ranks[0][0]["val"] + ranks[1][0]["val"]) == list(range(53))
    for rank, (whole, resumed) in enumerate(ranks):
        with DataLayer(database, 5, rank=rank, world_size=2) as layer:
            expected = [batch.index.tolist() for _ in range(3) for batch in layer]
        assert (whole["train"], resumed) == (expected, [expected[7:], expected[10:]])


JAX = """
import sys, jax, numpy as np
from prefetch import DataLayer
with DataLayer(sys.argv[1], 5, layout="NHWC", prefetch=1) as layer:
    data = layer.forward().data
    assert jax.dlpack.from_dlpack(data).unsafe_buffer_pointer() == data.ctypes.data
    held = [tuple(map(jax.dlpack.from_dlpack, layer.forward())) for _ in range(300)]
    for data, label in held:
        assert np.array_equal(data[0], layer.source[int(label[0])]["image"])
"""


def test_jax_takes_batches_through_dlpack_without_a_copy(database):
    result = run_python(JAX, database, JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
