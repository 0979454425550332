"""Draw the items of a data set, and stop one that would never end."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from ..isolation.blame import call_out
from ..records.errors import DelegationSetupError

# For data that does not state its length, or goes on beyond it.
MOST_ITEMS = 100_000
MOST_BYTES = 2 * 2**30

_END = object()


def is_stacked(data: object) -> bool:
    """Whether it is one item that holds all samples."""
    is_ragged = isinstance(data, np.ndarray) and data.ndim and data.dtype == object
    return isinstance(data, Tensor | np.ndarray | tuple | Mapping) and not is_ragged


class Source:
    """`role` is the name of the argument that the data was given as."""

    def __init__(self, data: Any, role: str) -> None:
        self._data = [data] if is_stacked(data) else data
        self._role = role
        self._length = _length_of(self._data)
        self._drawn = 0

    def __iter__(self) -> Iterator[Any]:
        items = self._iterator()
        while (item := call_out(next, items, _END)) is not _END:
            self._drawn += 1
            yield item

    def require_an_end(self, bytes_so_far: int) -> None:
        """Call this after each item, with the size of all the samples that were made of them."""
        if self._length is not None and self._drawn <= self._length:
            if self._drawn == 1:
                self._require_room(bytes_so_far * self._length)
        elif self._drawn > MOST_ITEMS or bytes_so_far > MOST_BYTES:
            raise DelegationSetupError(
                f"The {self._role} data does not seem to end. Data without a length may have up to "
                f"{MOST_ITEMS:,} items and {MOST_BYTES / 2**30:g} GiB. Cut it with "
                "itertools.islice(data, 500), or pass a list or a Dataset with __len__."
            )

    def _require_room(self, needed: int) -> None:
        folder = tempfile.gettempdir()
        if needed > (free := shutil.disk_usage(folder).free):
            raise DelegationSetupError(
                f"The {self._role} data has {self._length:,} items, about {needed / 2**30:,.1f} "
                f"GiB, and {folder} has room for {free / 2**30:,.1f}. Pass a part of it, as with "
                "torch.utils.data.Subset, or set TMPDIR to a larger disk."
            )

    def _iterator(self) -> Iterator[Any]:
        data = self._data
        is_iterable, is_indexed = (hasattr(type(data), n) for n in ("__iter__", "__getitem__"))
        if isinstance(data, str | bytes) or not (is_iterable or is_indexed):
            raise DelegationSetupError(
                f"{self._role} must be a list or generator of samples, a DataLoader, or one "
                f"stacked tensor or NumPy array, not {type(data).__name__}."
            )
        if not is_iterable and self._length is not None:
            # Python would read on until `__getitem__` raises, which a Dataset need never do.
            return islice(call_out(iter, data), self._length)
        items: Iterator[Any] = call_out(iter, data)
        return items


def _length_of(data: object) -> int | None:
    # A DataLoader has `__len__`, and raises there if its data set has none.
    with suppress(TypeError, NotImplementedError):
        return call_out(len, data) if isinstance(data, Sized) else None
    return None
