"""Which memory holds what, under a system config and a memory mode."""

import configparser
from dataclasses import dataclass
from pathlib import Path

from .compiled_for import Flags


@dataclass(frozen=True)
class Placement:
    # Vela's own figures call such weights "on-chip flash".
    weights_in_sram: bool
    # The scratch arena is in DRAM, and SRAM only caches it.
    has_cache: bool


def read_placement(ini: Path, flags: Flags) -> Placement | None:
    """None if the file does not say. A finished program may name one that is not here."""
    parser = configparser.ConfigParser(interpolation=None)

    def setting(section: str, key: str) -> str:
        found = parser[section]
        return found[key] if key in found else setting(found["inherit"], key)

    def memory_of(area: str) -> str:
        port = setting(f"Memory_Mode.{flags['--memory-mode']}", f"{area}_mem_area")
        return setting(f"System_Config.{flags['--system-config']}", f"{port}_port")

    try:
        parser.read(ini, encoding="utf-8")
        return Placement(memory_of("const") == "Sram", memory_of("arena") != "Sram")
    except (configparser.Error, KeyError, RecursionError, UnicodeDecodeError):
        return None
