"""Check many ordinary models, and print each one whose numbers or accuracy raise an alarm.

The torchvision and pretrained models need: pip install torchvision timm

It takes about an hour. The models are the examples, a transformer layer, a GRU, an LSTM, 16 rarer
layers, 200 seeded random networks, ten torchvision models at 64 pixels with and without batch norm
statistics, and the pretrained timm/resnet18.a1_in1k.
"""

import argparse
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from textwrap import indent

import torch
from torch import nn

from one_case import check_once, open_session  # isort: split

from mlperf_tiny import ARCHITECTURES, initialised
from pytest_delegation.report.failure import describe_failure
from random_networks import SINGLE_LAYERS, random_network
from small_models import FlattensWithReshape, KeywordSpotter, PreActivationDenseBlock

TORCHVISION = (
    *("resnet18", "mobilenet_v2", "mobilenet_v3_small", "squeezenet1_1", "shufflenet_v2_x0_5"),
    *("mnasnet0_5", "efficientnet_b0", "regnet_x_400mf", "regnet_y_400mf", "googlenet"),
)
IMAGE = (1, 3, 64, 64)
U85 = {"target": "ethos-u85-128"}


def sixteen_bits(spec):
    from executorch.backends.arm.quantizer import arm_quantizer as arm

    return arm.EthosUQuantizer(spec).set_global(arm.get_symmetric_a16w8_quantization_config())


def example(make_model, shape):
    model = initialised(make_model(), shape) if make_model in ARCHITECTURES else make_model().eval()
    return model, torch.randn(shape), {}


def vision(name, with_statistics):
    from torchvision.models import get_model

    options = {"aux_logits": False, "init_weights": True} if name == "googlenet" else {}
    model = get_model(name, **options)
    return initialised(model, IMAGE) if with_statistics else model.eval(), torch.randn(IMAGE), {}


def photo_crops(size):
    """Eight crops of scikit-learn's two sample photos, normalised as for ImageNet."""
    from sklearn.datasets import load_sample_images
    from torchvision.transforms import functional

    photos = [functional.to_tensor(photo.copy()) for photo in load_sample_images().images]
    crops = [crop for photo in photos for crop in functional.five_crop(photo, 320)[1:]]
    batch = functional.resize(torch.stack(crops), [size, size])
    return functional.normalize(batch, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def pretrained(name):
    import timm

    crops = photo_crops(96)
    model = timm.create_model(f"hf_hub:timm/{name}", pretrained=True).eval()
    return model, crops[:1].clone(), {"calibration": crops}


def sequence(make_model, **recipe):
    data = torch.randn(5, 1, 4, 16)
    return make_model().eval(), data[0], {"calibration": data[1:], **recipe, **U85}


def single(make_layer):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), make_layer()).eval()
    # The example goes beyond the calibrated range, so that layers saturate.
    data = torch.randn(4, 1, 3, 7, 10)
    return model, data[0] * 2, {"calibration": data[1:], **U85}


def drawn(seed):
    model, shape = random_network(seed)
    draw = random.Random(-seed)
    model, example, arguments = initialised(model, shape), torch.randn(shape), {}
    if draw.random() < 0.5:
        arguments["calibration"] = torch.randn(6, *shape)
    if draw.random() < 0.15:
        arguments["quantizer"] = sixteen_bits
    layout = draw.choice(["contiguous", "contiguous", "channels_last"])
    return model, example, {"layout": layout, **arguments, **draw.choice([{}, U85])}


transformer = partial(nn.TransformerEncoderLayer, 16, 2, 32, batch_first=True)
MODELS = {
    **{f"example/{a.__name__}": partial(example, a, a.input_shape) for a in ARCHITECTURES},
    "example/KeywordSpotter": partial(example, KeywordSpotter, (1, 1, 49, 10)),
    "example/FlattensWithReshape": partial(example, FlattensWithReshape, (1, 3, 8, 8)),
    "example/PreActivationDenseBlock": partial(example, PreActivationDenseBlock, (1, 3, 8, 8)),
    "sequence/transformer": partial(sequence, transformer),
    "sequence/transformer-16-bit": partial(sequence, transformer, quantizer=sixteen_bits),
    "sequence/GRU": partial(sequence, partial(nn.GRU, 16, 8, batch_first=True), strict=False),
    "sequence/LSTM": partial(sequence, partial(nn.LSTM, 16, 8, batch_first=True), strict=False),
    **{f"single/{name}": partial(single, make) for name, make in SINGLE_LAYERS.items()},
    **{f"random/{seed:03}": partial(drawn, seed) for seed in range(200)},
    **{f"torchvision/{name}-as-constructed": partial(vision, name, False) for name in TORCHVISION},
    **{f"torchvision/{name}-with-statistics": partial(vision, name, True) for name in TORCHVISION},
    "pretrained/resnet18.a1_in1k": partial(pretrained, "resnet18.a1_in1k"),
}


def main(prefixes):
    counts = Counter()
    with open_session() as session:
        for name in (name for name in MODELS if name.startswith(prefixes)):
            torch.manual_seed(0)
            model, inputs, arguments = MODELS[name]()
            result = replace(check_once(session, model, inputs, **arguments), model=name)
            numerics, accuracy = result.numerics, result.accuracy
            layers = f"{numerics.layers_compared} of {numerics.layers_total}" if numerics else "no"
            sqnr = f"{accuracy.sqnr_db} dB" if accuracy else ""
            print(f"{name:<48}{result.status:<11}{layers} layers  {sqnr}", flush=True)
            # A fallback takes the status, and would hide an alarm.
            is_wrong = result.faults_to_mend or (numerics and not numerics.matches)
            if run := result.program_run:
                is_wrong = is_wrong or not run.matches
                counts.update(files=1, exact=int(bool(run.matches)))
            is_alarm = bool(result.shortfalls or is_wrong)
            if is_alarm or result.error:
                print(indent(describe_failure(result), "    | "), flush=True)
            counts.update(models=1, alarms=int(is_alarm), errors=int(bool(result.error)))
            if numerics and numerics.matches:
                counts.update(layers=numerics.layers_total, compared=numerics.layers_compared)
    print(
        f"{counts['models']} models, {counts['alarms']} alarms, {counts['errors']} failed stages. "
        f"Where all agreed, {counts['compared']} of {counts['layers']} layers were compared. "
        f"{counts['files']} files were run, and {counts['exact']} were exact."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=[""], help="beginnings of names, as in random/0"
    )
    main(tuple(parser.parse_args().names))
