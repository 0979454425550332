"""The environment in which Arm's emulation layer runs VGF on any Vulkan driver."""

import os
import shlex
import sys
from importlib import import_module
from pathlib import Path

_LAYERS = "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation"
# Lavapipe, Mesa's driver for the CPU.
_DRIVER = "share/vulkan/icd.d/lvp_icd*.json"


def install_command() -> str:
    """It installs into a folder of its own, since the Python environment need not be conda's."""
    folder = shlex.quote(str(_own_prefix()))
    return f"micromamba create -y -p {folder} -c conda-forge mesa-lavapipe libvulkan-loader"


def variables() -> dict[str, str]:
    """Without a driver in the Python environment, the system's Vulkan loader picks one."""
    deployed = import_module("emulation_layer.cli").get_deploy_paths()
    libraries, driver = [deployed["LD_LIBRARY_PATH"]], {}
    for prefix in (_own_prefix(), Path(sys.prefix)):
        if manifest := next(prefix.glob(_DRIVER), None):
            libraries.append(str(prefix / "lib"))
            driver = {"VK_DRIVER_FILES": str(manifest)}
            break
    inherited = os.environ.get("LD_LIBRARY_PATH")
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*libraries, inherited])),
        "VK_LAYER_PATH": deployed["VK_LAYER_PATH"],
        "VK_INSTANCE_LAYERS": _LAYERS,
        **driver,
    }


def _own_prefix() -> Path:
    return Path(sys.prefix) / "vulkan"
