"""Vela takes the width of the NPU's bus from the name of the system config, and not from the NPU.

It is 8 bytes for a name that begins with `Ethos_U55`, and 16 for any other.
"""

import re

from .compiled_for import Flags

_U55_PREFIX = "Ethos_U55"


def fitting_name(flags: Flags) -> str | None:
    """A name that gives the NPU's own bus, or None if the system config has one."""
    name, npu = flags.get("--system-config"), flags.get("--accelerator-config", "")
    if name is None or name.startswith(_U55_PREFIX) == ("u55" in npu):
        return None
    family = "".join(re.findall(r"u\d+", npu)).upper()
    return f"Ethos_{family}_{name.removeprefix(_U55_PREFIX).lstrip('_')}"


def with_section_renamed(ini: bytes, old: str, new: str) -> bytes:
    """A section that already has the new name steps aside."""
    for before, after in ((new, f"{new}.unused"), (old, new)):
        # It stands in its own header, and wherever another section inherits from it.
        name = re.escape(f"System_Config.{before}".encode()) + rb"(?=\]|[ \t\r]*$)"
        replacement = f"System_Config.{after}".encode().replace(b"\\", rb"\\")
        ini = re.sub(name, replacement, ini, flags=re.MULTILINE)
    return ini


def misleading_name_warning(flags: Flags) -> str | None:
    if (better := fitting_name(flags)) is None:
        return None
    has, assumed = (8, 16) if better.startswith(_U55_PREFIX) else (16, 8)
    return (
        f"The name of the system config {flags['--system-config']} misleads Vela: it schedules the "
        f"program for a bus of {assumed} bytes, and this NPU's has {has}. A check reports the "
        f"cycles for the NPU's own bus. Rename the section to {better}, so that the schedule "
        "suits it too."
    )
