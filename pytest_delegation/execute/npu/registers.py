"""The codes of the commands, and the fields of the registers, by Vela's names for them.

They are those of `architecture/ethosu65/ethos_u65_interface.hpp`, which serves the U55 too, and of
`architecture/ethosu85/ethos_u85_interface.hpp`. All commands are listed, but only the fields that
decide a result or a limit.
"""

from typing import NamedTuple

# A command with this bit in its code has a second word.
LONG = 0x4000


class Field(NamedTuple):
    # Bits 0 to 15 are the parameter in the command's first word, and the rest its second word.
    first_bit: int
    bits: int
    # The names of its values. A field without any holds a number.
    names: dict[int, str] | None = None
    # Values that the NPU has besides, and the interpreter lacks. Any other value is invalid.
    unimplemented: dict[int, str] | None = None


class Interface(NamedTuple):
    """By code, the operations and the registers. By their names, the fields that they have."""

    operations: dict[int, str]
    registers: dict[int, str]
    fields: dict[str, dict[str, Field]]


def _from(first: int, names: str) -> dict[int, str]:
    """Names with consecutive numbers. A dash leaves a number out."""
    return {first + n: name for n, name in enumerate(names.split()) if name != "-"}


def _tiles(name: str, first: int) -> dict[int, str]:
    parts = ["BASE0", "BASE1", "BASE2", "BASE3", "STRIDE_X", "STRIDE_Y", "STRIDE_C"]
    return {LONG + first + n: f"{name}_{part}" for n, part in enumerate(parts)}


_OPERATIONS = {
    **_from(0, "STOP IRQ CONV DEPTHWISE - POOL ELEMENTWISE"),
    **_from(16, "DMA_START DMA_WAIT KERNEL_WAIT PMU_MASK"),
}
_REGISTERS = {
    **_from(256, "IFM_PAD_TOP IFM_PAD_LEFT IFM_PAD_RIGHT IFM_PAD_BOTTOM IFM_DEPTH_M1"),
    **_from(261, "IFM_PRECISION - IFM_UPSCALE - IFM_ZERO_POINT"),
    **_from(266, "IFM_WIDTH0_M1 IFM_HEIGHT0_M1 IFM_HEIGHT1_M1 - - IFM_REGION"),
    **_from(273, "OFM_WIDTH_M1 OFM_HEIGHT_M1 OFM_DEPTH_M1 OFM_PRECISION"),
    **_from(277, "OFM_BLK_WIDTH_M1 OFM_BLK_HEIGHT_M1 OFM_BLK_DEPTH_M1 OFM_ZERO_POINT"),
    **_from(282, "OFM_WIDTH0_M1 OFM_HEIGHT0_M1 OFM_HEIGHT1_M1 - - OFM_REGION"),
    **_from(288, "KERNEL_WIDTH_M1 KERNEL_HEIGHT_M1 KERNEL_STRIDE - ACC_FORMAT"),
    **_from(293, "ACTIVATION ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION"),
    **_from(303, "BLOCKDEP DMA0_SRC_REGION DMA0_DST_REGION DMA0_SIZE0 DMA0_SIZE1"),
    **_from(384, "IFM2_BROADCAST - - - - IFM2_PRECISION - - - IFM2_ZERO_POINT"),
    **_from(394, "IFM2_WIDTH0_M1 IFM2_HEIGHT0_M1 IFM2_HEIGHT1_M1 - - IFM2_REGION"),
    **_tiles("IFM", 0),
    **_tiles("OFM", 16),
    **_tiles("IFM2", 128),
    **_from(LONG + 32, "WEIGHT_BASE WEIGHT_LENGTH SCALE_BASE SCALE_LENGTH OFM_SCALE"),
    **_from(LONG + 48, "DMA0_SRC DMA0_DST DMA0_LEN"),
    **_from(LONG + 144, "WEIGHT1_BASE WEIGHT1_LENGTH"),
}

_TYPE_AND_FORMAT = {
    "activation_type": Field(0, 1, _from(0, "UNSIGNED SIGNED")),
    "activation_format": Field(6, 2, _from(0, "NHWC NHCWB16")),
}
_INPUT_PRECISION = {**_TYPE_AND_FORMAT, "activation_precision": Field(2, 2)}
_OUTPUT_PRECISION = {
    **_TYPE_AND_FORMAT,
    "activation_precision": Field(1, 2),
    "scale_mode": Field(8, 1, _from(0, "PER_CHANNEL GLOBAL")),
}
_DMA_REGION = {
    "region": Field(0, 3),
    "region_mode": Field(8, 1, _from(0, "EXTERNAL INTERNAL")),
    "stride_mode": Field(9, 2, _from(0, "D1 D2 D3")),
}
_FIELDS = {
    "IFM_UPSCALE": {"mode": Field(0, 2, _from(0, "NONE NEAREST ZEROS"))},
    "KERNEL_STRIDE": {
        "stride_x_lsb": Field(0, 1),
        "stride_y_lsb": Field(1, 1),
        "weight_order": Field(2, 1, _from(0, "DEPTH_FIRST PART_KERNEL_FIRST")),
        "dilation_x": Field(3, 1),
        "dilation_y": Field(4, 1),
        "stride_x_msb": Field(6, 1),
        "stride_y_msb": Field(9, 1),
    },
    **{f"WEIGHT{n}_LENGTH": {"length": Field(16, 32)} for n in ("", 1, 2, 3)},
    **{f"SCALE{n}_LENGTH": {"length": Field(16, 20)} for n in ("", 1)},
}
_ELEMENTWISE = _from(0, "MUL ADD SUB MIN MAX LRELU ABS CLZ SHR SHL")

# The U55 calls the first two DBL and TRUNCATE. They get the U85's names, as they round alike.
_U55_ROUNDING = Field(14, 2, _from(0, "DOUBLE_SYMMETRIC TRUNCATE_TO_ZERO NATURAL"))
_U55_SCALE = {"shift": Field(0, 6), "scale": Field(16, 32)}

U55 = Interface(
    _OPERATIONS,
    {
        **_REGISTERS,
        269: "IFM_IB_END",
        291: "PARALLEL_MODE",
        301: "AB_START",
        385: "IFM2_SCALAR",
        397: "IFM2_IB_START",
        **_from(LONG + 37, "OPA_SCALE OPB_SCALE"),
        **_from(LONG + 51, "DMA0_SKIP0 DMA0_SKIP1"),
        **_from(LONG + 146, "SCALE1_BASE SCALE1_LENGTH"),
    },
    {
        **_FIELDS,
        "POOL": {"mode": Field(0, 3, _from(0, "MAX AVERAGE REDUCE_SUM"))},
        "ACC_FORMAT": {"acc_format": Field(0, 2, _from(0, "I32 I40"), {2: "F16"})},
        "ELEMENTWISE": {"mode": Field(0, 6, _ELEMENTWISE)},
        "IFM_PRECISION": {
            **_INPUT_PRECISION,
            "scale_mode": Field(8, 2, _from(0, "OPA_OPB_16 OPA_32 OPB_32")),
            "round_mode": _U55_ROUNDING,
        },
        "IFM2_PRECISION": _INPUT_PRECISION,
        "OFM_PRECISION": {**_OUTPUT_PRECISION, "round_mode": _U55_ROUNDING},
        "IFM2_BROADCAST": {
            "broadcast_h": Field(0, 1),
            "broadcast_w": Field(1, 1),
            "broadcast_c": Field(2, 1),
            "operand_order": Field(6, 1, _from(0, "ORDER_B ORDER_A")),
            "broadcast_constant": Field(7, 1),
        },
        "ACTIVATION": {
            # Vela uses the built-in TANH and SIGMOID only for TensorFlow Lite's models.
            "activation_function": Field(
                0,
                5,
                {0: "RELU", **{16 + n: f"TABLE_{n}" for n in range(8)}},
                _from(3, "TANH SIGMOID"),
            ),
            "activation_clip_range": Field(
                12, 3, _from(0, "OFM_PRECISION - - FORCE_INT8 - FORCE_INT16"), {2: "FORCE_UINT8"}
            ),
        },
        "OFM_SCALE": _U55_SCALE,
        "OPA_SCALE": _U55_SCALE,
        "OPB_SCALE": {"scale": Field(16, 16)},
        "DMA0_SRC_REGION": _DMA_REGION,
        "DMA0_DST_REGION": _DMA_REGION,
    },
)

_STORAGE = {"activation_storage": Field(14, 2, _from(0, "TILE2X2 - CHAINED NONE"), {1: "TILE3X1"})}
_U85_SCALE = {"shift": Field(0, 6), "dbl_rnd": Field(6, 5), "scale": Field(16, 31)}
_U85_ROUNDINGS = "DOUBLE_SYMMETRIC NATURAL DOUBLE_ASYMMETRIC SYMMETRIC TRUNCATE_TO_ZERO"
_U85_ROUNDING = _from(0, f"{_U85_ROUNDINGS} TRUNCATE_TO_LOWER")
_BROADCAST = {"broadcast_mode": Field(0, 4, _from(0, "NONE H W HW C CH CW CWH SCALAR"))}
_RESIZE_STEP = {"one_step_int": Field(0, 4), "one_step_mod": Field(16, 11)}
_TABLES = "LUT_NONE LUT_U8_U8 - - LUT_S8_S8 LUT_S8_S16 - LUT_S8_S32 LUT_S16_S16 LUT_S16_S32"

U85 = Interface(
    {**_OPERATIONS, 7: "RESIZE", LONG + 256: "BRANCH"},
    {
        **_REGISTERS,
        264: "IFM_BROADCAST",
        **_from(298, "RESIZE_X_SCALE_N_M1 RESIZE_Y_SCALE_N_M1 RESIZE_X_OFFSET RESIZE_Y_OFFSET"),
        302: "WEIGHT_FORMAT",
        308: "DMA0_IDX_REGION",
        **_from(LONG + 37, "IFM_SCALE IFM2_SCALE OP_SCALAR"),
        **_from(LONG + 51, "DMA0_SRC_STRIDE0 DMA0_SRC_STRIDE1 DMA0_DST_STRIDE0 DMA0_DST_STRIDE1"),
        **_from(LONG + 55, "DMA0_IDX DMA0_IDX_MAX DMA0_IDX_SKIP1"),
        **_from(LONG + 146, "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH"),
        **_from(LONG + 150, "RESIZE_X RESIZE_Y"),
    },
    {
        **_FIELDS,
        "CONV": {"weights_ifm2": Field(0, 1)},
        "POOL": {
            "mode": Field(0, 3, _from(0, "MAX AVERAGE REDUCE_SUM SUM NONE MIN ARGMAX_X ARGMAX_Y"))
        },
        "ELEMENTWISE": {
            "mode": Field(
                0,
                6,
                {
                    **_ELEMENTWISE,
                    **_from(10, "LSR DIV"),
                    **_from(16, "CMP_EQ CMP_NE CMP_GE CMP_GT"),
                    **_from(33, "AND OR XOR NOT"),
                    42: "AND_NOT",
                },
            )
        },
        "RESIZE": {"mode": Field(0, 2, _from(0, "BILINEAR REPLICATE NEAREST"))},
        "BRANCH": {
            "branch_cond": Field(0, 1, _from(0, "ALWAYS RF_TRUE")),
            "branch_target": Field(16, 32),
        },
        "IFM_PRECISION": {**_INPUT_PRECISION, **_STORAGE},
        "IFM2_PRECISION": {**_INPUT_PRECISION, **_STORAGE},
        "OFM_PRECISION": {
            **_OUTPUT_PRECISION,
            **_STORAGE,
            "activation_reverse": Field(9, 2, _from(0, "NONE H W C")),
            "activation_transpose": Field(11, 3, _from(0, "HWC WHC HCW WCH - - CHW CWH")),
        },
        "IFM_BROADCAST": _BROADCAST,
        "IFM2_BROADCAST": _BROADCAST,
        "OP_SCALAR": {"scalar": Field(16, 32)},
        "ACC_FORMAT": {
            "acc_format": Field(0, 2, _from(0, "I32 I48")),
            "acc_input": Field(4, 2, _from(0, "RESET KEEP IFM2")),
            "acc_output": Field(6, 1, _from(0, "ENABLE DISABLE")),
            "microblock": Field(8, 3, _from(0, "U1X1 U1X2 U1X4 U2X2 U2X4 U4X4")),
        },
        "ACTIVATION": {
            "activation_function": Field(0, 5, _from(0, _TABLES), _from(10, "TANH SIGMOID")),
            "table": Field(5, 3),
            "activation_clip_range": Field(12, 1, _from(0, "B16 NONE")),
        },
        "WEIGHT_FORMAT": {
            "weight_format": Field(0, 1, _from(0, "SWD FWD")),
            "weight_sparsity": Field(4, 1, _from(0, "NONE SPARSE_2_4")),
        },
        "OFM_SCALE": {**_U85_SCALE, "round_mode": Field(13, 3, _U85_ROUNDING)},
        "IFM_SCALE": {**_U85_SCALE, "round_mode": Field(13, 1, _U85_ROUNDING)},
        "IFM2_SCALE": {**_U85_SCALE, "round_mode": Field(13, 1, _U85_ROUNDING)},
        "RESIZE_X": _RESIZE_STEP,
        "RESIZE_Y": _RESIZE_STEP,
        "DMA0_SRC_REGION": {**_DMA_REGION, "idx_mode": Field(11, 1)},
        "DMA0_DST_REGION": {**_DMA_REGION, "idx_mode": Field(11, 1)},
        "DMA0_IDX_MAX": {"idx_max": Field(16, 31)},
    },
)
