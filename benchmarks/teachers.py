"""The image teachers of the distillation benchmarks, and their data. Each is trained once, and kept."""

import gzip
import io
import time
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np
import safetensors.torch
import torch
import transformers
from commands import HERE
from PIL import Image
from tables import data_folder
from torch import Tensor, nn
from torch.nn import functional

from paring.train.devices import mixed_precision, working

WORK = HERE / "work" / "teachers"
FASHION = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
TRAINING_ROWS = {"cifar": 45_000, "fashion": 55_000}  # the rest of each training set is for choosing settings
SIDE = 64
Labelled = tuple[Tensor, Tensor]


def fit(model: nn.Module, data: Labelled, rate: float, done: Callable[[int], float], prepare: Callable) -> nn.Module:
    """Plain training on the labels, with flips and shifts, until `done(rows seen)` is 1."""
    model = model.to(memory_format=torch.channels_last).train()
    optimizer, seen = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.02, fused=True), 0
    with working(None):
        while True:
            for rows in torch.randperm(len(data[0])).split(64):
                if (share := done(seen)) >= 1:
                    return model.to(memory_format=torch.contiguous_format).eval()
                optimizer.param_groups[0]["lr"] = rate * min(share / 0.05 + 0.01, (1 - share) / 0.95)
                images = data[0][rows].float().roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
                images[::2] = images[::2].flip(3)
                with mixed_precision(images.device):
                    outputs = model(prepare(images).contiguous(memory_format=torch.channels_last))
                functional.cross_entropy(getattr(outputs, "logits", outputs).float(), data[1][rows]).backward()
                optimizer.step()
                optimizer.zero_grad()
                seen += len(rows)


def lasting(seconds: float) -> Callable[[int], float]:
    start = time.monotonic()
    return lambda _: (time.monotonic() - start) / seconds


def cifar_file(part: str) -> Path:
    """`train`, `dev` or `test`."""
    if part == "test":
        return data_folder() / "images/cifar10/test.parquet"
    if not (file := WORK / f"cifar-{part}.parquet").exists():
        WORK.mkdir(parents=True, exist_ok=True)
        table = duckdb.read_parquet(str(data_folder() / "images/cifar10/train.parquet")).df()
        table = table.sample(frac=1, random_state=0)
        rows = slice(TRAINING_ROWS["cifar"]) if part == "train" else slice(TRAINING_ROWS["cifar"], None)
        duckdb.from_df(table[rows]).write_parquet(str(file))
    return file


def cifar(part: str) -> Labelled:
    table = duckdb.read_parquet(str(cifar_file(part))).df()
    pixels = np.stack([Image.open(io.BytesIO(image)) for image in table.jpeg])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), torch.tensor(table.label.to_numpy(np.int64))


def cifar_pixels(images: Tensor) -> Tensor:
    return functional.interpolate((images.float() / 255 - 0.45) / 0.225, SIDE, mode="bilinear")


def cifar_teacher() -> Path:
    if not (folder := WORK / "cifar").exists():
        torch.manual_seed(0)
        model = transformers.AutoModelForImageClassification.from_pretrained(
            "microsoft/resnet-18", id2label={n: str(n) for n in range(10)}, ignore_mismatched_sizes=True
        )
        data = cifar("train")
        for rate, epochs in ((8e-4, 1.5), (2e-4, 0.7), (3e-4, 1.2)):
            fit(model, data, rate, lambda seen, epochs=epochs: seen / (epochs * len(data[0])), cifar_pixels)
        model.save_pretrained(folder)
        settings = {"size": {"height": SIDE, "width": SIDE}, "image_mean": [0.45] * 3, "image_std": [0.225] * 3}
        transformers.ViTImageProcessorPil(**settings).save_pretrained(folder)
    return folder


def fashion(part: str) -> Labelled:
    def read(kind: str, header: int) -> Tensor:
        content = gzip.decompress((FASHION / f"{'t10k' if part == 'test' else 'train'}-{kind}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    rows = {"train": slice(TRAINING_ROWS["fashion"]), "dev": slice(TRAINING_ROWS["fashion"], None), "test": slice(None)}
    return read("images-idx3", 16).view(-1, 1, 28, 28)[rows[part]] / 255, read("labels-idx1", 8)[rows[part]].long()


def convolutional(width: int, neurons: int) -> nn.Module:
    """The usual network for Fashion-MNIST: two pairs of convolutions, and a hidden layer."""
    layers: list[nn.Module] = []
    for inputs, outputs, pools in ((1, 1, False), (1, 1, True), (1, 2, False), (2, 2, True)):
        convolution = nn.Conv2d(inputs * width if layers else 1, outputs * width, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs * width), nn.ReLU(), *[nn.MaxPool2d(2)] * pools]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2 * width * 49, neurons), nn.ReLU(), nn.Linear(neurons, 10))


def fashion_teacher() -> nn.Module:
    torch.manual_seed(0)
    model, file = convolutional(32, 512), WORK / "fashion.safetensors"
    if not file.exists():
        WORK.mkdir(parents=True, exist_ok=True)
        fit(model, fashion("train"), 1.5e-3, lambda seen: seen / (4 * TRAINING_ROWS["fashion"]), lambda it: it)
        safetensors.torch.save_model(model, file)
    safetensors.torch.load_model(model, file)
    return model.eval()
