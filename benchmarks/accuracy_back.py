"""What the search finds for models that quantization harms, and what its fixes cost.

    python benchmarks/accuracy_back.py seeded
    python benchmarks/accuracy_back.py pretrained [NAME ...]

The pretrained models need: pip install torchvision timm scikit-image scikit-learn

The pretrained models are timm's, at 96 pixels. They are calibrated on 36 crops of nine sample
photos of scikit-image and scikit-learn, and judged on 36 other crops of the same photos.
"""

import argparse
import time
from importlib.resources import files

import torch

import lossy_models
from pytest_delegation import check
from pytest_delegation.report.failure import describe_failure
from scale import scaled

SEEDS = range(scaled(6, 1))
# The search was developed on the first two alone.
PRETRAINED = (
    *("mobilenetv3_small_050.lamb_in1k", "mobilenetv3_small_100.lamb_in1k"),
    *("mobilenetv2_100.ra_in1k", "efficientnet_b0.ra_in1k"),
)
PHOTOS = {
    "skimage.data": (
        *("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg"),
        *("motorcycle_left.png", "ihc.png", "retina.jpg"),
    ),
    "sklearn.datasets.images": ("china.jpg", "flower.jpg"),
}


def crops(seed):
    """Four of each photo, at 96 pixels."""
    from PIL import Image
    from torchvision import transforms

    crop = transforms.Compose(
        [
            transforms.RandomResizedCrop(96, scale=(0.3, 1)),
            transforms.ToTensor(),
            transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ]
    )
    paths = [files(package) / name for package, names in PHOTOS.items() for name in names]
    photos = [Image.open(path).convert("RGB") for path in paths]
    torch.manual_seed(seed)
    return torch.stack([crop(photo) for photo in photos * 4])


def pretrained(name):
    import timm

    return timm.create_model(f"hf_hub:timm/{name}", pretrained=True).eval(), crops(0), crops(1)


def search(name, model, calibration, evaluation, show):
    start = time.perf_counter()
    (result,) = check(
        model,
        calibration[:1],
        target="ethos-u55-128",
        layouts="contiguous",
        calibration=calibration,
        evaluation=evaluation,
        min_sqnr=20,
    )
    seconds = time.perf_counter() - start
    print(f"{name}: {result.status}, {result.accuracy.sqnr_db} dB, {seconds:.0f} s", flush=True)
    for fix in (fix for fix in result.fixes if fix.accuracy and fix.cycles):
        more = 100 * (fix.cycles / result.estimates.cycles - 1)
        figures = f"{fix.accuracy.sqnr_db:5.1f} dB {more:+4.0f} % cycles"
        print(f"    {fix.status:<12}{figures}  {fix.summary}", flush=True)
    if show and not result.passed:
        print(describe_failure(result), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", choices=["seeded", "pretrained"])
    parser.add_argument("names", nargs="*", help="names of timm's models")
    parser.add_argument("--show", action="store_true", help="print each failure")
    arguments = parser.parse_args()
    if arguments.models == "pretrained":
        for name in arguments.names or PRETRAINED:
            search(name, *pretrained(name), arguments.show)
    else:
        for make in (lossy_models.loud_channels, lossy_models.mixed_units)[: scaled(2, 1)]:
            for seed in SEEDS:
                search(f"{make.__name__}({seed})", *make(seed), arguments.show)
