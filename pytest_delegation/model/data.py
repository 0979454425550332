"""Read a data set in the forms that people have it, as samples shaped like the example."""

import heapq
import inspect
import math
import pickle
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import accumulate, cycle, islice, pairwise
from typing import IO, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..core.errors import DelegationSetupError
from ..core.wording import counted
from ..execute.layouts import dtype_name
from ..upstream.blame import call_out
from .example import DynamicDims, Inputs, admits, as_tensor, value_problem

# A sample's labels can have the input's shape, as the clean frames of a denoiser do.
_MOST_TARGETS = 2


class Spool:
    """Samples in a nameless temporary file. Any number of readers can iterate over it."""

    def __init__(self, file: IO[bytes], example: Inputs, reader: "_Reader", data: object) -> None:
        self._file = file
        self._example = example
        for tensors in reader.samples(data):
            # A clone keeps the dim order, and leaves behind the dataset that a row is a view of.
            pickle.dump([tensor.clone() for tensor in tensors], file)
        self._end = file.tell()
        # How many rows of the last sample only fill up its batch.
        self.filler_rows = reader.filler_rows

    def __iter__(self) -> Iterator[Inputs]:
        position = 0
        while position < self._end:
            self._file.seek(position)
            tensors = pickle.load(self._file)
            position = self._file.tell()
            yield self._example.with_tensors(tensors)


@contextmanager
def spooled(
    data: object,
    model: nn.Module,
    example: Inputs,
    role: str = "calibration",
    dims: DynamicDims = (),
    state: Collection[int] = (),
) -> Iterator[Spool]:
    """Read `data` once. `role` is the name of the argument that it was given as.

    Samples may have any size that `dims` admit. They need not have the inputs in `state`.
    """
    with tempfile.TemporaryFile() as file:
        spool = Spool(file, example, _Reader(model, example, role, dims, state), data)
        if not file.tell():
            raise DelegationSetupError(
                f"The {role} data is empty: there is no sample 0. A generator or iterator is "
                "used up by the first case that reads it, so create it inside the test."
            )
        yield spool


def _arrays(tree: object) -> list[Any]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor | np.ndarray)]


class _Unfit(Exception):
    """The rest of a sentence that begins with the sample's name."""


class _Reader:
    def __init__(
        self,
        model: nn.Module,
        example: Inputs,
        role: str,
        dims: DynamicDims,
        state: Collection[int],
    ) -> None:
        self.filler_rows = 0
        self._role = role
        self._example = example
        self._dims = dims or [{} for _ in example.tensors]
        self._args, kwargs = example.arguments()
        self._slots = [*self._args, *kwargs.values()]
        parameters = [*inspect.signature(model.forward).parameters, *[""] * len(self._slots)]
        self._names = [*parameters[: len(self._args)], *kwargs]
        self._rows: list[list[Tensor | None]] = []
        self._state_slots = _slots_within(self._slots, state)
        frames = (each for n, each in enumerate(self._slots) if n not in self._state_slots)
        self._first_frame = next(frames) if self._args else None

    def samples(self, data: object) -> Iterator[list[Tensor]]:
        if isinstance(data, tuple) and self._holds_samples(data):
            data = list(data)
        stacked, source, size = is_stacked(data), Source(data, self._role), 0
        for number, item in enumerate(source):
            name = f"{self._role.capitalize()} sample {number}"
            try:
                pieces, are_rows = self._split(self._match(item), stacked)
                for row, piece in enumerate(pieces):
                    if stacked:
                        name = f"{self._role.capitalize()} sample {row}"
                    tensors = self._converted(piece)
                    size += sum(tensor.nbytes for tensor in tensors if tensor is not None)
                    yield from self._collect(tensors, are_rows)
            except _Unfit as problem:
                raise DelegationSetupError(f"{name} {problem}") from None
            source.require_an_end(size)
        if self._rows:
            self.filler_rows = (self._example.batch_size or 1) - len(self._rows)
            # Repeating rows fills the last batch and leaves the observed range as it is.
            yield self._batch(list(islice(cycle(self._rows), self._example.batch_size)))

    def _holds_samples(self, items: tuple[Any, ...]) -> bool:
        """Whether a tuple is many samples, as from `split`, and not arguments and labels."""
        if not (surplus := self._surplus_inputs(items)):
            return False
        # A pair may be the input and the target of a denoiser, unless it was cut from one tensor.
        is_clear = len(items) > 2 or _share_a_storage(items)
        if is_clear and surplus == len(items) - len(self._given(items)):
            with suppress(_Unfit):
                self._match(items[0])
                return True
        raise DelegationSetupError(
            f"The {self._role} data is a tuple of {len(items)} items. A tuple holds the model's "
            f"arguments and then labels, but {counted(surplus, 'item')} beyond the arguments "
            f"{'looks' if surplus == 1 else 'look'} like an input. Put several samples in a list, "
            "and leave out labels of the input's shape."
        )

    def _surplus_inputs(self, items: Sequence[Any]) -> int:
        """How many of the items beyond the model's arguments look like one of the arguments."""
        used = len(self._given(items))
        taken = [self._kind(array) for array in _arrays(items[:used])]
        return sum(
            any(self._kind(array) in taken for array in _arrays(item)) for item in items[used:]
        )

    def _kind(self, array: Any) -> object:
        """Equal for two batches of one argument."""
        sizes = array.shape[array.ndim > 1 :] if not any(self._dims) else ()
        return array.ndim, tuple(sizes), "float" in str(array.dtype)

    def _given(self, item: Any) -> dict[int, Any]:
        """By the position of an argument, the part of the item that is meant for it."""
        slots = self._slots
        frames = [slot for slot in range(len(slots)) if slot not in self._state_slots]
        if isinstance(item, Mapping) and not isinstance(self._first_frame, Mapping):
            return {slot: item[name] for slot, name in enumerate(self._names) if name in item}
        if not self._is_arguments(item):
            return {frames[0]: item}
        has_state = all(_fills(item[n : n + 1], slots[n]) for n in self._state_slots)
        places = range(len(slots)) if has_state and len(item) >= len(self._args) else frames
        positional = len(self._args) or len(slots)
        return {slot: x for slot, x in zip(places, item, strict=False) if slot < positional}

    def _is_arguments(self, item: Any) -> bool:
        is_list = isinstance(item, list) and not _is_like(item, self._first_frame)
        return isinstance(item, tuple) or is_list

    def _match(self, item: Any) -> list[Any]:
        """One array per tensor of the example, or None where the example's own value stays."""
        slots, names, given = self._slots, self._names, self._given(item)
        if self._is_arguments(item) and (surplus := self._surplus_inputs(item)) > _MOST_TARGETS:
            raise _Unfit(
                f"has {surplus} items beyond the model's arguments that look like inputs, and "
                "would not be read. Make each of them an item of the data."
            )
        arrays: list[Any] = []
        for slot, wanted in enumerate(slots):
            count = len(_arrays(wanted))
            is_optional = slot not in given and slot >= len(self._args) and given
            if is_optional or slot in self._state_slots:
                arrays += [None] * count
            elif count:
                found = _arrays(_in_key_order(given.get(slot), wanted))
                if len(found) != count:
                    raise _Unfit(
                        f"has {len(found)} tensors for argument {names[slot] or slot}, and the "
                        f"example has {count}. A sample is a tensor, a tuple of the model's "
                        "arguments, or a dict of them by name."
                    )
                arrays += found
        return arrays

    def _split(self, arrays: list[Any], stacked: bool) -> tuple[Iterable[list[Any]], bool]:
        """Cut an item into whole samples, or else (True) into rows to be batched anew."""
        pairs = [
            (tuple(array.shape), _wanted(tuple(array.shape), tensor, dims, stacked))
            for array, tensor, dims in zip(arrays, self._example.tensors, self._dims, strict=True)
            if array is not None
        ]
        if all(shape == wanted for shape, wanted in pairs):
            return [arrays], False
        batch = self._example.batch_size
        batched = all(wanted[:1] == (batch,) for _, wanted in pairs)
        if batched and all(shape == wanted[1:] for shape, wanted in pairs):
            return [[None if array is None else array[None] for array in arrays]], True
        lengths = {shape[:1] for shape, _ in pairs}
        if len(lengths) == 1 and () not in lengths:
            rows = range(pairs[0][0][0])
            if all(shape[1:] == wanted for shape, wanted in pairs):
                return ([a if a is None else a[row, ...] for a in arrays] for row in rows), False
            if batched and all(shape[1:] == wanted[1:] for shape, wanted in pairs):
                return (
                    [a if a is None else a[row : row + 1] for a in arrays] for row in rows
                ), True
        raise _Unfit(_shape_problem(pairs, is_dynamic=any(self._dims)))

    def _converted(self, arrays: list[Any]) -> list[Tensor | None]:
        return [
            None if array is None else _convert(array, wanted.dtype)
            for array, wanted in zip(arrays, self._example.tensors, strict=True)
        ]

    def _collect(self, tensors: list[Tensor | None], is_row: bool) -> Iterator[list[Tensor]]:
        if not is_row or self._example.batch_size == 1:
            yield self._batch([tensors])
            return
        # A generator may fill the same buffer again for its next sample.
        self._rows.append([None if tensor is None else tensor.clone() for tensor in tensors])
        if _shapes(self._rows[0]) != _shapes(tensors):
            raise _Unfit(
                "has another size than the one before it, so they cannot share a batch. "
                "Give each sample a batch dim of its own."
            )
        if len(self._rows) == self._example.batch_size:
            yield self._batch(self._rows)
            self._rows = []

    def _batch(self, rows: list[list[Any]]) -> list[Tensor]:
        return [
            own if column[0] is None else column[0] if len(column) == 1 else torch.cat(column)
            for own, *column in zip(self._example.tensors, *rows, strict=True)
        ]


def _slots_within(slots: Sequence[Any], state: Collection[int]) -> list[int]:
    """The arguments that hold nothing but state. If all do, the samples have to give them."""
    ends = pairwise(accumulate((len(tree_leaves(slot)) for slot in slots), initial=0))
    found = [n for n, (a, b) in enumerate(ends) if a < b and {*range(a, b)} <= {*state}]
    return found if len(found) < len(slots) else []


def _share_a_storage(items: Sequence[Any]) -> bool:
    if not all(isinstance(each, Tensor) and each.layout == torch.strided for each in items):
        return False
    return len({each.untyped_storage().data_ptr() for each in items}) == 1


def _fills(given: object, wanted: object) -> bool:
    """Whether a part of a sample is a state, and not a label or the next argument."""
    counts = ([math.prod(each.shape) for each in _arrays(tree)] for tree in (given, wanted))
    return next(counts) == next(counts)


def _wanted(
    shape: tuple[int, ...], example: Tensor, dims: Mapping[int, Any], stacked: bool
) -> tuple[int, ...]:
    """The example's shape, with the sample's own size in each dynamic dim that admits it."""
    wanted = list(example.shape)
    for position, dim in dims.items():
        # From the end, since a sample may lack the batch dim or have one more in front.
        back = example.ndim - position
        is_stack = stacked and len(shape) == back
        if back <= len(shape) and not is_stack and admits(dim, shape[-back]):
            wanted[position] = shape[-back]
    return tuple(wanted)


def _shapes(row: list[Tensor | None]) -> list[object]:
    return [tensor.shape for tensor in row if tensor is not None]


def _is_like(item: list[Any], first_argument: object) -> bool:
    """Whether a list is the model's first argument, and not a DataLoader's list of arguments."""
    return isinstance(first_argument, list | tuple) and (
        len(item) == len(first_argument) and len(_arrays(item)) == len(_arrays(first_argument))
    )


def _in_key_order(value: Any, wanted: Any) -> Any:
    if isinstance(value, Mapping) and isinstance(wanted, Mapping):
        return [_in_key_order(value.get(key), part) for key, part in wanted.items()]
    if isinstance(value, list | tuple) and isinstance(wanted, list | tuple):
        return [*map(_in_key_order, value, wanted), *value[len(wanted) :]]
    return value


def _convert(array: Any, dtype: torch.dtype) -> Tensor:
    tensor = as_tensor(array)
    if not isinstance(tensor, Tensor) or tensor.is_floating_point() != dtype.is_floating_point:
        found = str(array.dtype).removeprefix("torch.")
        raise _Unfit(
            f"is {found}, and the example input is {dtype_name(dtype)}. "
            "Convert and scale it as you do the model's real input."
        )
    tensor = tensor.to(dtype)
    if problem := value_problem(tensor):
        raise _Unfit(problem)
    return tensor


def _shape_problem(
    pairs: Sequence[tuple[tuple[int, ...], tuple[int, ...]]], *, is_dynamic: bool
) -> str:
    wrong = [pair for pair in pairs if pair[0][1:] != pair[1][1:]]
    shape, wanted = (wrong or [pair for pair in pairs if pair[0] != pair[1]])[0]
    problem = f"has shape {shape}, and the example input has {wanted}."
    channels_last = (*wanted[2:], *wanted[1:2])
    if len(wanted) > 2 and shape[-len(channels_last) :] == channels_last:
        return (
            f"{problem} It looks like NHWC given for NCHW: "
            f"move the channels with x.movedim(-1, {1 - len(wanted)}) or np.moveaxis."
        )
    if is_dynamic:
        return f"{problem} Only dynamic dims may differ, and only between their min and max."
    return f"{problem} Only the batch size may differ, and it must be the same for all arguments."


# Draw the items of a data set, and stop one that would never end.

# These limit data that does not state its length, or goes on beyond it.
MOST_ITEMS = 100_000
MOST_BYTES = 2 * 2**30

_END = object()


def is_stacked(data: object) -> bool:
    """Whether the data is one item that holds all samples."""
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


def spread(samples: Iterable[Inputs], most: int) -> Iterator[tuple[int, Inputs]]:
    """A few samples from all over a data set, which is often sorted by class, with their numbers.

    The first is among them. `samples` is read twice.
    """
    total = sum(1 for _ in samples)
    chosen = {total * step // most for step in range(most)}
    return ((number, sample) for number, sample in enumerate(samples) if number in chosen)


# The order in which the methods of one program are called.


Sample = TypeVar("Sample")


def interleaved(samples: Mapping[str, Iterable[Sample]]) -> Iterator[tuple[str, Sample]]:
    """Each method's samples in their order, spread evenly among those of the others.

    So with 2 samples for `encode` and 20 for `decode`, ten decodes follow each encode.
    The samples of several methods are read twice.
    """

    def timed(method: str) -> Iterator[tuple[Fraction, str, Sample]]:
        count = sum(1 for _ in samples[method]) if len(samples) > 1 else 1
        return ((Fraction(n, count), method, each) for n, each in enumerate(samples[method]))

    # Among equals, `merge` keeps the order of the methods.
    merged = heapq.merge(*map(timed, samples), key=lambda call: call[0])
    return ((method, sample) for _, method, sample in merged)
