"""The window that a convolution or a pool slides over its input."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .errors import ProgramFault
from .feature_maps import output_shape, read_input
from .memory import Array, Memory
from .stream import Operation

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Each pair is for the height, and then for the width."""

    # How far it reaches, with its dilation.
    extent: Pair
    stride: Pair
    dilation: Pair
    padding: tuple[Pair, Pair]

    @classmethod
    def of(cls, op: Operation) -> "Window":
        def field(name: str) -> int:
            return op.number("KERNEL_STRIDE", name)

        def stride(axis: str) -> int:
            return 1 + field(f"stride_{axis}_lsb") + 2 * field(f"stride_{axis}_msb")

        return cls(
            extent=(op.size("KERNEL_HEIGHT"), op.size("KERNEL_WIDTH")),
            stride=(stride("y"), stride("x")),
            dilation=(1 + field("dilation_y"), 1 + field("dilation_x")),
            padding=(
                (op["IFM_PAD_TOP"], op["IFM_PAD_BOTTOM"]),
                (op["IFM_PAD_LEFT"], op["IFM_PAD_RIGHT"]),
            ),
        )

    @property
    def taps(self) -> Pair:
        (height, width), (down, across) = self.extent, self.dilation
        return (height - 1) // down + 1, (width - 1) // across + 1

    @property
    def is_padded(self) -> bool:
        return self.padding != ((0, 0), (0, 0))

    def read_input(self, op: Operation, memory: Memory, depth: int) -> Array:
        """No register holds the input's size. It is as large as the output needs it to be."""
        height, width = (
            (size - 1) * stride + extent - sum(padding)
            for size, stride, extent, padding in zip(
                output_shape(op), self.stride, self.extent, self.padding, strict=False
            )
        )
        if min(height, width) < 0:
            raise ProgramFault("has more padding than its windows cover")
        upscale = op.choice("IFM_UPSCALE", "mode")
        if upscale == "NONE":
            return read_input(op, memory, "IFM", (height, width, depth))
        stored = read_input(op, memory, "IFM", ((height + 1) // 2, (width + 1) // 2, depth))
        if upscale == "NEAREST":
            return stored.repeat(2, axis=0).repeat(2, axis=1)[:height, :width]
        with_zeros = np.zeros((height, width, depth), stored.dtype)
        with_zeros[::2, ::2] = stored
        return with_zeros

    def over(self, values: Array, padding: int = 0) -> Array:
        """A view with the output's height and width, the input's depth, and then the taps."""
        if self.is_padded:
            values = np.pad(values, (*self.padding, (0, 0)), constant_values=padding)
        if self.extent == (1, 1):
            windows = values[..., None, None]
        else:
            windows = sliding_window_view(values, (*self.extent, 1))[..., 0]
        (step_y, step_x), (gap_y, gap_x) = self.stride, self.dilation
        return windows[::step_y, ::step_x, :, ::gap_y, ::gap_x]
