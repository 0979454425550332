"""Copy memory. See `GenerateDMA` in the three `*_register_cs_generator.cpp`.

A transfer has planes of rows of bytes. A U85 can take the numbers of one side's rows from a list.
"""

import numpy as np

from .errors import ProgramFault
from .memory import BYTE, INTERNAL, Block, Memory
from .stream import Operation

_SIDES = ("DMA0_SRC", "DMA0_DST")


def transfer(op: Operation, memory: Memory) -> None:
    modes = [op.choice(f"{side}_REGION", "stride_mode") for side in _SIDES]
    planes = op["DMA0_SIZE1"] if "D3" in modes else 1
    rows = op["DMA0_SIZE0"] if modes != ["D1", "D1"] else 1
    shape = (planes, rows, op.address("DMA0_LEN"))
    if 0 in shape:
        raise ProgramFault("copies nothing")
    blocks = [_block(op, side, shape) for side in _SIDES]
    is_indexed = [op.npu.is_u85 and op.number(f"{side}_REGION", "idx_mode") for side in _SIDES]
    if not any(is_indexed):
        memory.copy(*blocks)
        return
    for plane in range(planes):
        for row, index in enumerate(_indices(op, memory, plane, rows)):
            source, destination = (
                _row_of(block, plane, index if indexed else row)
                for block, indexed in zip(blocks, is_indexed, strict=True)
            )
            memory.copy(source, destination)


def _block(op: Operation, side: str, shape: tuple[int, int, int]) -> Block:
    register, (_, rows, length) = f"{side}_REGION", shape
    if op.npu.is_u85:
        plane_stride, row_stride = op.stride(f"{side}_STRIDE1"), op.stride(f"{side}_STRIDE0")
    elif op.choice(register, "stride_mode") == "D1":
        plane_stride, row_stride = rows * length, length
    else:
        plane_stride = rows * length + op.stride("DMA0_SKIP1")
        row_stride = length + op.stride("DMA0_SKIP0")
    is_internal = op.choice(register, "region_mode") == "INTERNAL"
    region = INTERNAL if is_internal else op.number(register, "region")
    return Block(region, op.address(side), BYTE, shape, (plane_stride, row_stride, 1))


def _indices(op: Operation, memory: Memory, plane: int, rows: int) -> list[int]:
    address = op.address("DMA0_IDX") + plane * (4 * rows + op.stride("DMA0_IDX_SKIP1"))
    indices = memory.read(Block(op["DMA0_IDX_REGION"], address, np.dtype("u4"), (rows,), (4,)))
    if indices.max() > (last := op.number("DMA0_IDX_MAX", "idx_max")):
        raise ProgramFault(f"has the index {indices.max():,}, where the last row is {last:,}")
    return list(map(int, indices))


def _row_of(block: Block, plane: int, row: int) -> Block:
    address = block.address + plane * block.strides[0] + row * block.strides[1]
    return Block.of_bytes(block.region, address, block.shape[2])
