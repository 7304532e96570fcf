"""A stored result comes back as a private copy that cannot be told from the original."""

import collections
import dataclasses
import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from autotune.loading.cache.encoding import Decoder, Encoded, Unkeepable


def copied(value, **options):
    stored = b"".join(Encoded("heading", value, **options).parts)

    def read_into(buffer, offset):
        buffer[:] = stored[offset : offset + len(buffer)]

    decoder = Decoder(read_into, 0)
    assert decoder.heading == "heading"
    return decoder.load()


SHAPES = st.lists(st.integers(0, 5), max_size=3)


@given(SHAPES, st.sampled_from(["u1", "f2", ">i4", "c8", "?", "U3", "M8[s]", "i2,f4"]), st.randoms(), st.booleans())
def test_arrays_keep_their_type_strides_and_flags(shape, dtype, chance, is_writeable):
    array = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    array = array.transpose(chance.sample(range(array.ndim), array.ndim))
    array = array[(*(slice(None, None, chance.choice([1, -1, 2])) for _ in shape), ...)]
    array.flags.writeable = is_writeable
    copy = copied(array)
    assert np.array_equal(copy, array) and copy.dtype == array.dtype and copy.flags.writeable == is_writeable
    assert not np.shares_memory(copy, array) and (copy.strides == array.strides or not array.size)


@given(SHAPES, st.sampled_from([torch.uint8, torch.bfloat16, torch.int64, torch.bool, torch.complex64]), st.randoms())
def test_tensors_keep_their_type_and_layout(shape, dtype, chance):
    tensor = torch.arange(int(np.prod(shape))).to(dtype).reshape(shape)
    tensor = tensor.permute(chance.sample(range(tensor.ndim), tensor.ndim))
    tensor = tensor[tuple(slice(chance.randrange(2), None, chance.choice([1, 2])) for _ in shape)]
    copy = copied(tensor)
    assert torch.equal(copy, tensor) and (copy.dtype, copy.stride()) == (dtype, tensor.stride())
    copy.resize_(1000)


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Box:
    corners: np.ndarray


def test_containers_subclasses_and_images_come_back_whole():
    (tagged := torch.ones(3).as_subclass(Tagged)).spacing = torch.eye(2)
    (image := Image.new("RGB", (3, 2), "red")).info["dpi"] = 72, 72
    twice = np.ones(4)
    copy = copied(collections.OrderedDict(a=tagged, b=[Box(twice), twice], c=image, d=np.float32(2)))
    assert type(copy) is collections.OrderedDict and type(copy["a"]) is Tagged and type(copy["d"]) is np.float32
    assert torch.equal(copy["a"].spacing, torch.eye(2)) and copy["c"] == image
    assert copy["b"][0].corners is copy["b"][1] and copy["b"][1].flags.owndata


def unopened():
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    return Image.open(file)


@pytest.mark.parametrize(
    "make",
    [
        lambda: (whole := np.ones(9), whole[2:]),
        lambda: np.ones(10**5)[:: 10**3],
        lambda: torch.ones(10**5)[:3],
        lambda: torch.ones(3, requires_grad=True),
        lambda: torch.ones(3).share_memory_(),
        lambda: torch.ones(3).to_sparse(),
        lambda: np.ma.ones(3),
        lambda: iter([1]),
        lambda: lambda: 1,
        io.BytesIO,
        unopened,
    ],
)
def test_what_would_not_come_back_as_it_is_is_refused(make):
    with pytest.raises(Unkeepable):
        Encoded((), make())


def test_a_reader_may_not_keep_objects_whose_unpickling_runs_code():
    with pytest.raises(Unkeepable):
        Encoded((), {"box": Box(np.ones(2))}, only_plain=True)
