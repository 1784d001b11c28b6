import numpy as np
import pytest

from prefetch import ConfigError, DataLayer, mix
from prefetch.sources import open_source


def sharded(sizes):
    source = open_source(np.zeros((sum(sizes), 1, 1), np.uint8))
    source.held = []
    source.shard_bounds = lambda: np.cumsum([0, *sizes])
    source.hold_shards = lambda now, then: source.held.append((now, then))
    return source, np.repeat(np.arange(len(sizes)), sizes)


@pytest.mark.parametrize("seed", range(25))
def test_ranks_take_equal_steps_cover_each_epoch_and_share_few_shards(seed):
    rng = np.random.default_rng(seed)
    source, shard_of = sharded(rng.integers(0, 30, rng.integers(3, 30)) + seed % 2)
    ranks, window, size = rng.integers(1, 5, 3).tolist()
    settings = {"world_size": ranks, "shard_window": window, "seed": seed, "last_batch": "partial"}
    runs = []
    for rank in range(ranks):
        with DataLayer(source, size, rank=rank, **settings) as layer:
            runs.append([[batch.index for batch in layer] for _ in range(2)])
    assert len({len(epoch) for run in runs for epoch in run}) == 1
    for epoch in range(2):
        seen = [np.concatenate(run[epoch]) for run in runs]
        assert sorted(np.concatenate(seen)) == list(range(len(source)))
        assert sum(len(set(shard_of[own])) for own in seen) <= len(set(shard_of)) + ranks - 1
        for shards in (shard_of[own] for own in seen):
            is_open = [set(shards[:at]) & set(shards[at:]) for at in range(len(shards))]
            assert max(map(len, is_open), default=0) <= window


def test_forward_keeps_a_rank_to_its_shards_across_epochs_and_announces_them():
    source, shard_of = sharded([11] * 23)
    streams = []
    for rank in range(3):
        source.held.clear()
        with DataLayer(source, 4, rank=rank, world_size=3, shard_window=2) as layer:
            streams.append(np.concatenate([layer.forward().index for _ in range(64)]))
        assert set(shard_of[streams[-1]]) <= {s for now, _ in source.held for s in shard_of[now]}
    in_order = np.stack(streams, 1).ravel()
    for epoch in range(3):
        records = in_order[253 * epoch :][:253]
        assert sorted(records) == list(range(253))
        assert all(len(set(shard_of[records[lane::3]])) <= 9 for lane in range(3))


def test_a_state_keeps_its_world_size_but_not_its_batch_size():
    source, _ = sharded([10] * 10)

    def layer(size, world_size=2):
        return DataLayer(source, size, rank=1, world_size=world_size, shard_window=2)

    with layer(5) as first, layer(2) as second, layer(5, 4) as wider:
        first.forward()
        second.load_state_dict(first.state_dict())
        with pytest.raises(ConfigError, match="world_size 2"):
            wider.load_state_dict(first.state_dict())
        rest = [
            np.concatenate([x.forward().index for _ in range(n)])
            for x, n in ((first, 4), (second, 10))
        ]
    assert np.array_equal(*rest)


def test_a_mix_and_substitutes_stay_within_the_windows():
    (first, _), (second, _) = sharded([10] * 12), sharded([10] * 4)
    with DataLayer(mix([first, second]), 20, shard_window=1, rank=0, world_size=2) as layer:
        assert all(len(set(batch.index // 10)) <= 3 for batch in layer)
        order, positions = layer._pipeline._shared.reader.order, np.arange(160)
        own = order.records(positions * 0, positions)
        assert sorted(own) == list(range(160))
        assert np.array_equal(order.records(positions * 0, positions, 3) // 10, own // 10)
    with pytest.raises(ConfigError, match="shard_window=0"):
        DataLayer(first.resample(weights=np.ones(120)), 4, shard_window=2)
