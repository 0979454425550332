"""The functions and classes that a key may know by name alone.

The versions of the tools say what each does. None reads a file or the environment, looks up a name
that it is given as text, or tells export from an eager run.
"""

import re

_UPSTREAM = ("torch", "torchao", "executorch")
_QUANTIZERS = r"(torchao|executorch)\..*quantiz.*"
_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float int isinstance iter len list map max min "
    "next object pow range reversed round set slice sorted str sum super tuple zip"
)
_TRUSTED = (
    r"torch\.(?!compile$|from_file$|is_grad_enabled$)\w+",
    r"torch\.(nn|functional|_tensor|_C\._(nn|fft|linalg|special))\..+",
    r"torch\.ops\.aten\..+",
    # These give the same answer in export.
    r"torch\.(_jit_internal\..+|jit\._trace\.is_tracing)",
    # What `@torch.no_grad()` is made of.
    r"torch\.(autograd\.grad_mode|utils\._contextlib)\..+",
    # Every timm model has a branch for checkpointing. The second is that function's decorator.
    r"torch\.(utils\.checkpoint\.checkpoint|_compile\._disable_dynamo\..+)",
    _QUANTIZERS,
    rf"builtins\.({'|'.join(_BUILTINS.split())}|\w*(Error|Exception))",
    r"(math|itertools|_operator)\.\w+",
    r"abc\.ABC|typing\.Generic|collections\.OrderedDict|functools\.partial",
    r"types\.SimpleNamespace|argparse\.Namespace",
)
_IS_TRUSTED = re.compile("|".join(_TRUSTED))


def is_trusted(name: str) -> bool:
    """`name` is dotted, and starts with the module that defines the thing."""
    return bool(_IS_TRUSTED.fullmatch(name))


def is_upstreams(name: str) -> bool:
    return name.partition(".")[0] in _UPSTREAM


def is_for_quantizing(name: str) -> bool:
    return bool(re.fullmatch(_QUANTIZERS, name))
