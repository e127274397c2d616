"""What a PyTorch user would write for a folder of photos. Each prints its test accuracy.

python -m benchmarks.timm_scripts frozen|finetune FOLDER ID SIDE PRECISION
"""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.backbones import create_twin, fold_batch_norm

BATCH = 32
EPOCHS = 4


def batches(folder: Path, net: Any, side: int, *, augment: bool = False) -> Any:
    from torchvision import datasets, transforms  # which imports only after timm has

    resize = [transforms.Resize((side, side), transforms.InterpolationMode.BICUBIC)]
    if augment:
        resize = [transforms.RandomResizedCrop(side, (0.5, 1)), transforms.RandomHorizontalFlip()]
    scale = transforms.Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    photos = datasets.ImageFolder(
        folder, transforms.Compose([*resize, transforms.ToTensor(), scale])
    )
    return torch.utils.data.DataLoader(photos, BATCH, shuffle=augment)


@torch.inference_mode()
def outputs(net: nn.Module, loader: Iterable[Any], dtype: torch.dtype) -> tuple[Any, Any]:
    """The net's outputs and the labels, as NumPy arrays."""
    net = fold_batch_norm(net.eval()).to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    pairs = [(net(x.to(dtype, memory_format=torch.channels_last)).float(), y) for x, y in loader]
    values, labels = (torch.cat(column).numpy() for column in zip(*pairs, strict=True))
    return values, labels


def frozen(folder: Path, name: str, side: int, dtype: torch.dtype) -> float:
    """Logistic regression on standardised features."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    net = create_twin(name, size=side, num_classes=0)
    train, test = (outputs(net, batches(folder / s, net, side), dtype) for s in ("train", "test"))
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    return float(head.fit(*train).score(*test))


def finetune(folder: Path, name: str, side: int, dtype: torch.dtype) -> float:
    """All weights train, with AdamW on a one-cycle schedule, random crops and flips."""
    torch.manual_seed(0)
    classes = sum(path.is_dir() for path in (folder / "train").iterdir())
    net = create_twin(name, size=side, num_classes=classes)
    net = net.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    loader = batches(folder / "train", net, side, augment=True)
    optimizer = torch.optim.AdamW(net.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, EPOCHS * len(loader))
    for _ in range(EPOCHS):
        for images, labels in loader:
            with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
                logits = net(images.to(memory_format=torch.channels_last))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits.float(), labels).backward()
            optimizer.step()
            schedule.step()
    logits, labels = outputs(net, batches(folder / "test", net, side), dtype)
    return float((logits.argmax(1) == labels).mean())


if __name__ == "__main__":
    script, folder, name, side, precision = sys.argv[1:]
    work = {"frozen": frozen, "finetune": finetune}[script]
    print(work(Path(folder), name, int(side), getattr(torch, precision)))
