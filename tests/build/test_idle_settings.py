"""A quantizer's setting that matches nothing."""

from executorch.backends.arm import quantizer as arm
from torch import nn

from tiny_models import Conv, image


def test_a_name_that_matches_no_module_is_named_with_the_nearest(check):
    def naming(*names):
        def quantizer(spec):
            config = arm.get_symmetric_quantization_config()
            made = arm.EthosUQuantizer(spec).set_global(config)
            for name in names:
                made.set_module_name(name, config)
            return made

        return quantizer

    model, x = nn.Sequential(Conv()), image()
    assert check(model, x, quantizer=naming("0", "0.conv")).warnings == ()
    # The graph is the same, so this also shows that the cache keeps the two apart.
    assert check(model, x, quantizer=naming("conv")).warnings == (
        "set_module_name('conv') does nothing: no module that runs has this name. "
        "The nearest is '0.conv'.",
    )
