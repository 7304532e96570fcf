"""Loaders that borrow torch's iterators: their trainer creates one itself, and never calls `DataLoader.__iter__`.

Ultralytics does that from a subclass of DataLoader. fastai does it on a stand-in that only has a DataLoader's
attributes, and that the rest of autotune gets to see as a real DataLoader.
"""

import functools
import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from autotune.loading.objects import is_user_code
from autotune.loading.torch_internals import copy_sampling, iterates_dataset

# What torch's iterators read from a loader, beside its dataset, its sampler and its `worker_init_fn`.
_ARGUMENTS = (
    "collate_fn",
    "drop_last",
    "generator",
    "in_order",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
)
_VIEW = "_autotune_view"

_trainers = weakref.WeakKeyDictionary[Any, str]()


def trainer_of(loader: Any) -> str:
    """Name the package that creates this loader's iterators itself, or the script. "" for any other loader."""
    return _trainers.get(loader, "")


def as_borrowed_loader(owner: Any) -> Any:
    """Return the DataLoader that represents an object for which a trainer is creating one of torch's iterators.

    None if there can be none, as for an object that has no attributes of its own.
    """
    try:
        loader = owner if isinstance(owner, DataLoader) else _LoaderView.of(owner)
    except (AttributeError, TypeError):
        return None
    _trainers[loader] = "the script" if is_user_code(type(owner)) else type(owner).__module__.partition(".")[0]
    return loader


def class_name(loader: Any) -> str:
    """Name a loader's class. A stand-in's would mean nothing to the user."""
    return "loader" if isinstance(loader, _LoaderView) else type(loader).__name__


class _StreamView(IterableDataset[Any]):
    """A stand-in's iterable as an IterableDataset. It has the length of the loader that the script iterates."""

    def __init__(self, iterable: Any, holder: Any) -> None:
        self._viewed_iterable, self._viewed_holder = iterable, holder

    def __iter__(self) -> Iterator[Any]:
        iterator: Iterator[Any] = iter(self._viewed_iterable)
        return iterator

    def __len__(self) -> int:
        return len(self._viewed_holder)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed_iterable, name)  # a `worker_init_fn` finds this object in `get_worker_info()`

    def __reduce__(self) -> tuple[Any, ...]:
        return _stream_view, (self._viewed_iterable, self._viewed_holder)


@functools.cache
def _stream_class(name: str) -> type[_StreamView]:
    return type(name, (_StreamView,), {"__module__": IterableDataset.__module__})


def _stream_view(iterable: Any, holder: Any) -> _StreamView:
    """Return a view whose class is named after the holder's, as a loader is known by its dataset's class."""
    return _stream_class(type(holder).__name__)(iterable, holder)


def _holder_of(stand_in: Any) -> Any:
    """Return the loader that the script iterates: the object that the stand-in refers to, and that holds it."""
    others = (each for each in vars(stand_in).values() if each is not stand_in and type(each).__dictoffset__)
    return next((each for each in others if any(part is stand_in for part in vars(each).values())), stand_in.dataset)


class _LoaderView(DataLoader[Any]):
    """A DataLoader with a stand-in's attributes. It is stored on the stand-in, and so lives as long."""

    def __init__(self, stand_in: Any) -> None:
        super().__init__(stand_in.dataset, batch_size=None, worker_init_fn=stand_in.worker_init_fn)
        self._made_from = stand_in, stand_in.dataset, stand_in.worker_init_fn
        if iterates_dataset(stand_in) and not isinstance(self.dataset, IterableDataset):
            vars(self)["dataset"] = _stream_view(self.dataset, _holder_of(stand_in))

    def _is_of(self, stand_in: Any) -> bool:
        """Whether it was made for this stand-in, and for the dataset and the function that this has now."""
        earlier, dataset, init = self._made_from
        return earlier is stand_in and dataset is stand_in.dataset and bool(init == stand_in.worker_init_fn)

    @classmethod
    def of(cls, stand_in: Any) -> "_LoaderView":
        """Return the stand-in's view, with the attributes that the stand-in has now."""
        view = vars(stand_in).get(_VIEW)
        if not (isinstance(view, cls) and view._is_of(stand_in)):
            view = vars(stand_in)[_VIEW] = cls(stand_in)
        for name in _ARGUMENTS:
            # A bound method is a new object each time, which would look like a change between epochs.
            if (value := getattr(stand_in, name, getattr(view, name))) != getattr(view, name):
                vars(view)[name] = value
        if not view.num_workers:
            view.prefetch_factor = None
        context = getattr(stand_in, "multiprocessing_context", None)
        copy_sampling(stand_in, view, None if isinstance(context, types.ModuleType) else context)
        return view

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a saved copy of the stand-in must open without autotune


class ForwardingIterator:
    """What one of torch's iterators turns into if a hook has another iterator for its loader."""

    _target: Any

    @classmethod
    def turn(cls, iterator: Any, target: Any) -> None:
        """Make `iterator`, which was never initialised, pass everything on to `target`."""
        iterator.__class__, iterator._target = cls, target

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._target)

    def __len__(self) -> int:
        return len(self._target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)
