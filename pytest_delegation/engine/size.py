"""Refuse a model or an input that no target could hold, before it uses up the host's memory."""

from torch import Tensor, nn

from ..backends.protocol import Target
from ..inputs.example import Inputs
from ..records.errors import DelegationSetupError


def require_plausible_size(model: nn.Module, example: Inputs, target: Target) -> None:
    elements = sum(tensor.numel() for tensor in example.tensors)
    if elements > target.most_input_elements:
        largest = max(example.tensors, key=Tensor.numel)
        raise DelegationSetupError(
            f"The example input has {elements:,} elements, far more than {target.name} can hold "
            f"(limit: {target.most_input_elements:,}). Its largest tensor has shape "
            f"{tuple(largest.shape)}. Pass one batch of the size that you ship, not a data set."
        )
    named = (*model.named_parameters(), *model.named_buffers())
    weights = {name: value.numel() for name, value in named if not nn.parameter.is_lazy(value)}
    if sum(weights.values()) > target.most_weights:
        name = max(weights, key=weights.__getitem__)
        raise DelegationSetupError(
            f"The model has {sum(weights.values()):,} weights, far more than {target.name} can "
            f"hold (limit: {target.most_weights:,}). The largest tensor is {name}, with "
            f"{weights[name]:,}. Shrink it, or check only the part that you ship."
        )
