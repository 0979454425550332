"""What export_script.py reaches in another file."""

from enum import Enum


class Scales(Enum):
    PER_CHANNEL = 1
    PER_TENSOR = 2


WEIGHTS = Scales.PER_CHANNEL
INTEGER_IO = False


def normalized(frame):
    return frame / 1.0
