"""Turn a call's result into bytes and back, so that the copy has the same types, strides and flags.

A result is pickled, except for the memory of its arrays and tensors. That is read straight into the new ones.
"""

import collections
import io
import itertools
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from autotune.loading.batches import is_dense_tensor
from autotune.loading.memory_files import bytes_at

_PLAIN = (collections.OrderedDict, complex, np.generic, np.dtype, torch.dtype, torch.Size)
_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
_LENGTH_BYTES = 8


class Unkeepable(Exception):
    """A call's arguments, state or result cannot be compared or copied exactly."""


def is_image(value: Any) -> bool:
    """Whether it is one of Pillow's images."""
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _stored_array(*layout: Any) -> Any:
    """Stands in a pickle for an array. `Decoder` puts its own method in this function's place."""


def _stored_tensor(*layout: Any) -> Any:
    """Stands in a pickle for a tensor, likewise."""


def _as_subclass(tensor: torch.Tensor, kind: type[torch.Tensor], attributes: dict[str, Any]) -> torch.Tensor:
    tensor = tensor.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


class _Encoder(pickle.Pickler):
    """Pickles a result, and notes where the memory of its arrays is."""

    def __init__(self, file: io.BytesIO, only_plain: bool) -> None:
        super().__init__(file, protocol=5)
        self._only_plain = only_plain
        self.spans: list[tuple[int, int]] = []  # addresses and sizes

    def _add_span(self, address: int, size: int, shown: int) -> None:
        if size > 2 * shown + 4096:
            raise Unkeepable("It is a small view of a large array.")
        self.spans.append((address, size))

    def _reduce_array(self, array: Any) -> Any:
        reaches = [stride * (length - 1) for stride, length in zip(array.strides, array.shape, strict=True)]
        before = -sum(reach for reach in reaches if reach < 0) if array.size else 0
        size = sum(map(abs, reaches)) + array.itemsize if array.size else 0
        self._add_span(array.__array_interface__["data"][0] - before, size, array.nbytes)
        return _stored_array, (size, array.shape, array.dtype, before, array.strides, array.flags.writeable)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if type(tensor) is not torch.Tensor or vars(tensor):
            if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
                raise Unkeepable("It is a parameter.")
            return _as_subclass, (tensor.as_subclass(torch.Tensor), type(tensor), vars(tensor))
        is_special = tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
        if is_special or not (is_dense_tensor(tensor) and tensor.is_cpu) or tensor.is_shared():
            raise Unkeepable("It is no ordinary tensor.")
        storage = tensor.untyped_storage()
        self._add_span(storage.data_ptr(), storage.nbytes(), tensor.nbytes)
        layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _stored_tensor, (storage.nbytes(), tensor.dtype, *layout)

    def reducer_override(self, value: Any) -> Any:
        """Take the memory out of arrays and tensors, and refuse what a pickle would not bring back as it is."""
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return self._reduce_array(value)
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        is_special_image = is_image(value) and (type(value).__name__ != "Image" or value.palette is not None)
        if is_special_image or isinstance(value, np.ndarray | Iterator | io.IOBase):
            raise Unkeepable(f"It holds a {type(value).__name__}.")
        if self._only_plain and not isinstance(value, (*_PLAIN, *_CODE)):
            raise Unkeepable(f"Unpickling a {type(value).__name__} may do anything.")
        return NotImplemented


class Encoded:
    """The `parts` to store for a heading and a result. They are valid until the result is changed.

    With `only_plain`, the result may hold nothing but arrays, tensors, numbers, text and containers.
    """

    def __init__(self, heading: Any, value: Any, *, only_plain: bool = False) -> None:
        (file := io.BytesIO()).write(bytes(_LENGTH_BYTES))
        pickle.dump(heading, file, protocol=5)
        self._encoder = encoder = _Encoder(file, only_plain)  # it keeps all that it has seen alive
        try:
            encoder.dump(value)
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            raise Unkeepable(str(error)) from error
        spans = [span for span in encoder.spans if span[1]]
        if any(address + size > later for (address, size), (later, _) in itertools.pairwise(sorted(spans))):
            raise Unkeepable("Two of its arrays share memory.")
        pickled = file.getbuffer()
        pickled[:_LENGTH_BYTES] = (len(pickled) - _LENGTH_BYTES).to_bytes(_LENGTH_BYTES, "little")
        self.parts = [pickled, *itertools.starmap(bytes_at, spans)]
        self.size = sum(map(len, self.parts))


class Decoder(pickle.Unpickler):
    """Reads what `Encoded` has made: the `heading` at once, and the result in `load()`.

    `read_into(buffer, offset)` fills a buffer from where the parts lie, one after the other from `offset` on.
    """

    def __init__(self, read_into: Callable[[memoryview, int], None], offset: int) -> None:
        self._read_into, self._offset = read_into, offset
        self._read(length := memoryview(bytearray(_LENGTH_BYTES)))
        self._read(pickled := memoryview(bytearray(int.from_bytes(length, "little"))))
        self.heading = pickle.load(file := io.BytesIO(pickled))
        super().__init__(file)

    def _read(self, buffer: memoryview) -> None:
        self._read_into(buffer, self._offset)
        self._offset += len(buffer)

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found is _stored_array:
            return self._array
        return self._tensor if found is _stored_tensor else found

    def _array(self, size: int, shape: Any, dtype: Any, offset: int, strides: Any, is_writeable: bool) -> Any:
        array = memory = np.empty(shape, dtype)
        if size and (array.strides != strides or array.nbytes != size):
            memory = np.empty(size, np.uint8)
            array = np.ndarray(shape, dtype, memory, offset, strides)
        if size:
            self._read(bytes_at(memory.__array_interface__["data"][0], size))
        array.flags.writeable = is_writeable
        return array

    def _tensor(self, size: int, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
        storage = torch.empty(size, dtype=torch.uint8, device="cpu").untyped_storage()
        if size:
            self._read(bytes_at(storage.data_ptr(), size))
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, offset, shape, strides)
