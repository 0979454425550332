"""The versions that reports and baselines record."""

from contextlib import suppress
from importlib import metadata

from ..backends import TOOLS


def installed_versions() -> dict[str, str]:
    versions = {}
    for name in ("pytest-delegation", "executorch", "torch", "torchao", *TOOLS):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
