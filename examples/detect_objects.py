"""Pretrained DETR and its score threshold in one program: `python examples/detect_objects.py`.

It takes the paths of pictures, or else uses the portrait that comes with matplotlib.
"""

import sys

import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import DetrConfig, DetrForObjectDetection, DetrImageProcessorPil, ResNetConfig

import refimpl

NAME = "facebook/detr-resnet-50"
SIZE = {"height": 256, "width": 256}

# The checkpoint names its ResNet's weights as timm does. These are transformers' names for them.
RENAMED = {
    r"model\.conv1\.": "model.embedder.embedder.convolution.",
    r"model\.bn1\.": "model.embedder.embedder.normalization.",
    r"\.downsample\.0\.": ".shortcut.convolution.",
    r"\.downsample\.1\.": ".shortcut.normalization.",
    **{rf"\.layer{n + 1}\.": f".encoder.stages.{n}.layers." for n in range(4)},
    **{rf"\.conv{n + 1}\.": f".layer.{n}.convolution." for n in range(3)},
    **{rf"\.bn{n + 1}\.": f".layer.{n}.normalization." for n in range(3)},
}


def load_detr():
    """DETR on transformers' own ResNet-50, so that it needs neither timm nor torchvision."""
    settings, _ = DetrConfig.get_config_dict(NAME)
    config = DetrConfig(**settings, backbone_config=ResNetConfig(out_features=["stage4"]))
    model, report = DetrForObjectDetection.from_pretrained(
        NAME, config=config, key_mapping=RENAMED, output_loading_info=True
    )
    # Frozen batch norms have no use for a count of training batches, which is no weight.
    unplaced = [key for keys in report.values() for key in keys if "num_batches_tracked" not in key]
    assert not unplaced, f"these weights are missing or unused: {unplaced}"
    return model


def main(paths):
    model, processor = load_detr(), DetrImageProcessorPil(size=SIZE)

    def detect(pixels, size, threshold):
        return processor.post_process_object_detection(model(pixels), threshold, size)[0]

    fast = refimpl.compile(detect)
    for path in paths:
        image = Image.open(path).convert("RGB")
        pixels = processor(image, return_tensors="pt").pixel_values
        size = torch.tensor([[image.height, image.width]])
        # Each value of a Python float would be traced anew, where a tensor is just data.
        for threshold in torch.tensor([1.0, 0.9, 0.01]):
            with torch.no_grad():
                found, expected = fast(pixels, size, threshold), detect(pixels, size, threshold)
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
            names = sorted({model.config.id2label[label] for label in found["labels"].tolist()})
            print(f"above {threshold:.2f}: {len(found['boxes'])} boxes {names}")
    print(f"eager's detections, with {fast.compilations} compilation")


if __name__ == "__main__":
    main(sys.argv[1:] or [get_sample_data("grace_hopper.jpg", asfileobj=False)])
