import random
import time

import numpy as np
import pytest

from prefetch import DataLayer, SourceError, Transform
from prefetch.engine.sizing import Counts
from tests.support import Memory, run_python, stream


def test_abandoned_layers_and_many_epochs_leak_nothing():
    result = run_python("from tests.reliability.soak import main; main(200, 0.05)")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("seed", range(8))
def test_delays_failures_and_resizes_never_deadlock_or_reorder(pixels, seed):
    chance, items = (
        random.Random(seed),
        [b"bad" if n % 13 == 5 else x for n, x in enumerate(pixels)],
    )
    is_troubled = False

    def dawdle(image, _generator=None):
        if is_troubled and chance.random() < 0.02:
            time.sleep(chance.random() * 0.004)
        return image

    def read_badly(indices):
        if is_troubled and dawdle(chance).random() < 0.1:
            raise SourceError("the disk blinked")

    source, transform = (
        Memory(items, before_read=read_badly),
        Transform(crop_size=9, function=dawdle),
    )
    expected = stream(source, 7, transform, 150, on_error="skip", threads=1)[0].reshape(
        150, 7, 3, 9, 9
    )
    with DataLayer(
        source, 7, transform, on_error="skip", threads=1, parser_threads=1, prefetch=1
    ) as layer:
        is_troubled, step, saved = True, 0, (0, layer.state_dict())
        layer._pipeline._assembler._batch_bytes = chance.choice(
            [1 << 24, 1 << 22]
        )  # many short jobs
        while step < 150:
            if chance.random() < 0.2:
                layer._pipeline._tuner.counts = Counts(*(chance.randint(1, n) for n in (8, 32, 8)))
            if chance.random() < 0.1:
                saved = step, layer.state_dict()
            elif chance.random() < 0.03:
                step = saved[0]
                layer.load_state_dict(saved[1])
            try:
                assert np.array_equal(layer.forward().data, expected[step])
                step += 1
            except SourceError:
                continue
