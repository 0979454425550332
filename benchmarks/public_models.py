"""Fourteen models of public libraries, each with its example and its calibration data.

The libraries build the models, and the pretrained weights come from Hugging Face. A model without
published weights there gets seeded ones, and batch statistics from the calibration data.

Images have 64 pixels, or 96 for the detectors. MiniLM has 16 tokens, and Whisper's encoder one
second of sound. Each model is calibrated on 8 samples. The models of ultralytics and torchvision,
mobilevit and ghostnet are untrained, so their accuracy is not judged.
"""

from pathlib import Path

import torch
from torch import nn

from scale import scaled

SAMPLES = 8
SENTENCES = [
    "Turn the kitchen light off.",
    "What will the weather be like tomorrow morning?",
    "The pump has been making a strange noise since Monday.",
    "Set a timer for twelve minutes, please.",
    "Nobody was at the door when the bell rang.",
    "Play something quiet.",
    "How much charge is left in the battery?",
    "Remind me to water the plants on Friday evening.",
]


def photos(size):
    """Seeded crops of the two photos that come with ultralytics."""
    import ultralytics
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    files = sorted(Path(ultralytics.__file__).with_name("assets").glob("*.jpg"))
    images, crop = [decode_image(file) for file in files], v2.RandomResizedCrop(size)
    return [crop(images[n % len(images)])[None].contiguous() / 255 for n in range(SAMPLES)]


def normalized(images):
    return [(image - 0.45) / 0.225 for image in images]


def with_statistics(model, samples):
    """Without them, the activations of an untrained model fade to zero."""
    norms = [each for each in model.eval().modules() if isinstance(each, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        norm.train()
    with torch.no_grad():
        model(torch.cat(samples))
    return model.eval(), samples


def of_timm(name, size, *, pretrained, **settings):
    import timm

    model, samples = timm.create_model(name, pretrained, **settings), normalized(photos(size))
    return (model.eval(), samples) if pretrained else with_statistics(model, samples)


def of_torchvision(name, size, **settings):
    from torchvision.models import get_model

    return with_statistics(get_model(name, **settings), normalized(photos(size)))


def of_ultralytics(name, size):
    """Fused, and with the head's flag set, as that library's own exporter has it."""
    from ultralytics.nn.tasks import DetectionModel

    model, samples = with_statistics(DetectionModel(f"{name}.yaml", verbose=False), photos(size))
    model.fuse(verbose=False)
    model.model[-1].export, model.model[-1].format = True, "executorch"
    with torch.no_grad():
        # The head makes its anchors in the first call for a shape.
        model(samples[0])
    return model, samples


class SsdHeads(nn.Module):
    """The part of an SSD that goes to a device. The rest sorts boxes, by their values."""

    def __init__(self, ssd):
        super().__init__()
        self.backbone, self.head = ssd.backbone, ssd.head

    def forward(self, image):
        return self.head(list(self.backbone(image).values()))


def ssdlite():
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    ssd = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=4)
    return with_statistics(SsdHeads(ssd), normalized(photos(96)))


def minilm():
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = AutoTokenizer.from_pretrained(name)(
        SENTENCES, padding="max_length", max_length=16, return_tensors="pt"
    )
    rows = zip(tokens["input_ids"].split(1), tokens["attention_mask"].split(1), strict=True)
    model = AutoModel.from_pretrained(name, use_kernels=False).eval()
    return model, [(ids.clone(), mask.clone()) for ids, mask in rows]


def whisper_encoder():
    """For one second of sound, here a chirp in noise."""
    from transformers import AutoFeatureExtractor, AutoModel

    name, frames, time = "openai/whisper-tiny", 100, torch.arange(16_000) / 16_000
    encoder = AutoModel.from_pretrained(name, use_kernels=False).encoder.eval()
    encoder.config.max_source_positions = encoder.max_source_positions = frames // 2
    positions = encoder.embed_positions.weight[: frames // 2].clone()
    encoder.embed_positions = nn.Embedding.from_pretrained(positions)
    chirps = [torch.sin(2_000 * (n + 1) * time**2) for n in range(SAMPLES)]
    sounds = [(chirp + 0.1 * torch.randn_like(chirp)).numpy() for chirp in chirps]
    features = AutoFeatureExtractor.from_pretrained(name)(
        sounds, sampling_rate=16_000, max_length=len(time), return_tensors="pt"
    )
    return encoder, [each.contiguous() for each in features["input_features"].split(1)]


TUNED_ON = {
    "yolov8n": lambda: of_ultralytics("yolov8n", 96),
    "mobilenet_v2": lambda: of_torchvision("mobilenet_v2", 64, width_mult=0.35),
    "resnet18": lambda: of_timm("resnet18.a1_in1k", 64, pretrained=True),
    "lraspp": lambda: of_torchvision("lraspp_mobilenet_v3_large", 64, weights_backbone=None),
    "mobilenetv3_small": lambda: of_timm("mobilenetv3_small_050.lamb_in1k", 64, pretrained=True),
    "edgenext": lambda: of_timm("edgenext_xx_small.in1k", 64, pretrained=True),
    "deit_tiny": lambda: of_timm("deit_tiny_patch16_224.fb_in1k", 64, pretrained=True, img_size=64),
    "minilm": minilm,
    "whisper_encoder": whisper_encoder,
}
# No change to the plugin is made, or chosen, by how these fare.
HELD_OUT = {
    "yolo11n": lambda: of_ultralytics("yolo11n", 96),
    "ssdlite": ssdlite,
    "mobilevit": lambda: of_timm("mobilevit_xxs", 64, pretrained=False),
    "shufflenet": lambda: of_torchvision("shufflenet_v2_x0_5", 64),
    "ghostnet": lambda: of_timm("ghostnet_050", 64, pretrained=False),
}
# Their accuracy says nothing, so it is not judged.
UNTRAINED = {
    "yolov8n",
    "mobilenet_v2",
    "lraspp",
    "yolo11n",
    "ssdlite",
    "mobilevit",
    "shufflenet",
    "ghostnet",
}
# The smoke test has none of the libraries.
MODELS = scaled(
    TUNED_ON | HELD_OUT,
    {"one_convolution": lambda: (nn.Conv2d(3, 8, 3).eval(), [torch.randn(1, 3, 8, 8)])},
)


def build(name):
    """The model, its example, and its calibration data."""
    torch.manual_seed(0)
    model, samples = MODELS[name]()
    return model, samples[0], samples
