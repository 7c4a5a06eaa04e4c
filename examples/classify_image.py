"""Name what a photograph shows, with a pretrained ResNet-18 built from Treadle's Symbol API.

Needs the `examples` extra. The first run downloads the weights (45 MB) from Hugging Face.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from skimage import data

import treadle as td
from treadle.sym import Variable

WEIGHTS = "timm/resnet18.a1_in1k"
CLASS_NAMES = "microsoft/resnet-50"  # its configuration lists ImageNet's classes
SIZE, CROP_SHARE = 224, 0.95
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def conv_norm(x: td.Symbol, conv: str, norm: str, stride: int, padding: int) -> td.Symbol:
    x = td.sym.conv2d(x, Variable(f"{conv}.weight"), stride=stride, padding=padding, name=conv)
    statistics = [Variable(f"{norm}.{part}") for part in ("weight", "bias", "running_mean", "running_var")]
    return td.sym.batch_norm(x, *statistics, name=norm)


def block(x: td.Symbol, name: str, stride: int) -> td.Symbol:
    y = td.sym.relu(conv_norm(x, f"{name}.conv1", f"{name}.bn1", stride, 1), name=f"{name}.act1")
    y = conv_norm(y, f"{name}.conv2", f"{name}.bn2", 1, 1)
    if stride > 1:
        x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride, 0)
    return td.sym.relu(y + x, name=name)


def resnet18() -> td.Symbol:
    """Return the network, with its variables named as timm names its weights."""
    x = td.sym.relu(conv_norm(Variable("image"), "conv1", "bn1", 2, 3), name="stem")
    x = td.sym.max_pool2d(x, 3, stride=2, padding=1, name="pool")
    for layer, stride in enumerate((1, 2, 2, 2), 1):
        x = block(block(x, f"layer{layer}.0", stride), f"layer{layer}.1", 1)
    return td.sym.linear(x.mean(axis=(2, 3)), Variable("fc.weight"), Variable("fc.bias"), name="logits")


def load_weights() -> dict[str, np.ndarray]:
    weights = load_file(hf_hub_download(WEIGHTS, "model.safetensors"))
    return {name: array for name, array in weights.items() if not name.endswith("num_batches_tracked")}


def load_photo(path: Path | None) -> np.ndarray:
    """Return a photograph, or scikit-image's cat, as a batch of one normalised centre crop."""
    photo = ImageOps.exif_transpose(Image.open(path)) if path else Image.fromarray(data.chelsea())
    if photo.mode.startswith("I"):  # 16-bit grey, which convert() would clip
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    on_white = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    margin = (1 - CROP_SHARE) / 2
    crop = ImageOps.fit(on_white.convert("RGB"), (SIZE, SIZE), Image.Resampling.BICUBIC, bleed=margin)
    pixels = (np.asarray(crop) / 255 - MEAN) / DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=Path, help="an image file (default: scikit-image's cat)")
    try:
        image = load_photo(parser.parse_args().photo)
    except (OSError, Image.DecompressionBombError) as error:
        parser.error(f"cannot read the photo: {error}")
    names = json.loads(Path(hf_hub_download(CLASS_NAMES, "config.json")).read_bytes())["id2label"]

    executor = td.sym.softmax(resnet18()).bind({"image": image, **load_weights()})
    (probabilities,) = executor.run()[0]
    for index in probabilities.argsort()[::-1][:5]:
        print(f"{probabilities[index]:6.1%}  {names[str(index)]}")


if __name__ == "__main__":
    main()
