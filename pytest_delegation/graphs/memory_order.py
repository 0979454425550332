"""How a tensor's elements lie in memory. The place of a dim of size 1 changes nothing about it."""

from collections.abc import Sequence

from ..records.result import ProgramTensor

CHANNELS_LAST = (0, 2, 3, 1)


def lies_as(tensor: ProgramTensor, dim_order: Sequence[int]) -> bool:
    """Whether its elements are in memory as that dim order would have them."""
    if len(dim_order) != len(tensor.shape):
        return False
    own, other = (
        [d for d in order if tensor.shape[d] != 1] for order in (tensor.dim_order, dim_order)
    )
    return own == other


def is_row_major(tensor: ProgramTensor) -> bool:
    return lies_as(tensor, range(len(tensor.shape)))


def all_lie_alike(tensors: Sequence[ProgramTensor]) -> bool:
    """Whether those with the shape of the last also have its order."""
    result = tensors[-1]
    return all(lies_as(each, result.dim_order) for each in tensors if each.shape == result.shape)


def is_same_memory(tensor: ProgramTensor, view: ProgramTensor) -> bool:
    """Whether the tensor's memory, as it lies, is that of its view."""
    both = (tensor, view)
    keeps_channels = tensor.shape[:2] == view.shape[:2]
    are_images = all(lies_as(each, CHANNELS_LAST) for each in both)
    return all(map(is_row_major, both)) or (keeps_channels and are_images)


def described_orders(tensors: Sequence[ProgramTensor]) -> str:
    """`dim order (0, 2, 3, 1)`. Vectors have just one, and are left out."""
    orders = dict.fromkeys(each.dim_order for each in tensors if len(each.shape) > 1)
    return f"dim order{'s' if len(orders) > 1 else ''} {' and '.join(map(str, orders))}"
