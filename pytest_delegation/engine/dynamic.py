"""What dynamic shapes add to a check: two more samples, and a warning."""

from torch.export import ExportedProgram

from ..graphs.sizes import size_ranges
from ..inputs.dynamic import at_extreme_sizes
from ..inputs.example import Inputs
from ..numerics.programs import Program
from ..records.errors import ToolError
from .model import ModelUnderTest


def extreme_samples(model: ModelUnderTest, program: Program) -> dict[str, Inputs]:
    """Export does not try the ends of a range, so the model itself may refuse them."""
    samples = at_extreme_sizes(model.example, model.dynamic_dims, program.size_ranges)
    for name, sample in samples.items():
        try:
            program.values_of(sample.leaves, ())
        except (RuntimeError, IndexError) as error:
            raise ToolError(
                f"The model itself fails on {name}. Narrow the min and max of its Dim.\n"
                f"{str(error).splitlines()[0]}",
                transient=False,
            ) from None
    return samples


def unbounded_dims(exported: ExportedProgram) -> list[str]:
    return [
        f"Dim {dim} of input {position} has no max, so ExecuTorch picks one, which can be as low "
        "as the example's size. No larger size was compared. Give its Dim a max."
        for position, dims in enumerate(size_ranges(exported))
        for dim, sizes in dims.items()
        if sizes.most is None
    ]
