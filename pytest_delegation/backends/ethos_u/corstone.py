"""Which Corstone FVP models which NPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Corstone:
    executable: str
    macs: int
    board_prefix: str
    subsystem_prefix: str = ""
    parameters: tuple[str, ...] = ()


def corstone_for(name: str) -> Corstone:
    _, family, macs = name.split("-")
    if family != "u85":
        return Corstone(f"FVP_Corstone_SSE-300_Ethos-{family.upper()}", int(macs), "mps3_board.")
    return Corstone(
        "FVP_Corstone_SSE-320",
        int(macs),
        board_prefix="mps4_board.",
        subsystem_prefix="mps4_board.subsystem.",
        parameters=("vis_hdlcd.disable_visualisation=1", "mps4_board.uart0.unbuffered_output=1"),
    )
