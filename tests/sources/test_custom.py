import io
import pickle

import numpy as np
import pytest
from PIL import Image

from prefetch import DataLayer, RecordError, SourceError, concat, recipes
from prefetch.sources import Records
from tests.support import Memory, stream


def altered(pixels, alter):
    class Altered(Memory):
        def read(self, indices):
            return alter(super().read, indices) if 13 in indices else super().read(indices)

    return Altered(pixels)


@pytest.mark.parametrize(
    "alter",
    [
        lambda read, indices: read(indices[indices != 13]),
        lambda read, indices: read(np.tile(indices, 50)),
        lambda read, indices: Records(read(indices).images, indices[1:]),
        lambda read, indices: Records(read(indices).images, indices.astype(str)),
    ],
)
def test_a_read_that_does_not_match_its_request_is_refused(pixels, alter):
    with DataLayer(altered(pixels, alter), 5, phase="TEST") as layer, pytest.raises(SourceError):
        list(layer)


def leaves_it_blank(read, indices):
    records = read(indices)
    records.images.rows["kind"][indices == 13] = 0
    return Records(records.images, indices.astype(np.int32).tolist())


def raises_for_it(_read, _indices):
    raise RecordError("memory", "13", 13, "smudged")


@pytest.mark.parametrize("alter", [leaves_it_blank, raises_for_it])
def test_a_record_that_the_source_does_not_give_is_a_bad_record(pixels, alter):
    errors = []
    with DataLayer(altered(pixels, alter), 5, phase="TEST", on_error=errors.append) as layer:
        batches = list(layer)
    assert [error.index for error in errors] == [13]
    assert all(np.array_equal(data, pixels[label]) for data, label in batches)
    assert {label.dtype for _, label in batches} == {np.dtype(np.int64)}


def test_a_batch_can_be_pickled(database):
    with DataLayer(database, 5) as layer:
        batch = layer.forward()
    copy = pickle.loads(pickle.dumps(batch))
    assert copy.keys == batch.keys
    assert np.array_equal(copy.data, batch.data)


def test_a_field_of_text_is_a_list(pixels):
    source = altered(pixels, lambda read, n: read(n)._replace(fields={"name": n.astype(str)}))
    with DataLayer(source, len(pixels), shuffle=False) as layer:
        assert layer.forward().name == [str(n) for n in range(len(pixels))]


def test_the_exception_of_a_dataset_is_the_cause_of_its_error(pixels):
    class Dataset(list):
        def __getitem__(self, index):
            return self.missing if index == 13 else super().__getitem__(index)

    for source in (Dataset(pixels), concat(Dataset(pixels), list(pixels))):
        with DataLayer(source, 20, shuffle=False) as layer, pytest.raises(RecordError) as caught:
            layer.forward()
        assert isinstance(caught.value.__cause__, AttributeError)


def test_grey_pillow_images_become_colour_as_their_files_do(jpegs):
    pictures = [Image.open(io.BytesIO(data)) for data in jpegs]
    found, expected = (
        stream(x, 24, recipes.imagenet_val(32))[0] for x in (pictures, Memory(jpegs))
    )
    assert pictures[-1].mode == "L"
    assert np.array_equal(found, expected)
