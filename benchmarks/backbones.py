"""The pretrained backbones' twins in timm, for `benchmarks.compare` and the parity tests."""

import functools
import itertools
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn


class Backbone(NamedTuple):
    name: str  # as in `model.name`
    image_size: int


BACKBONES = {
    "timm_resnet18": Backbone("timm/resnet18.a1_in1k", 224),
    "timm_resnet50": Backbone("timm/resnet50.a1_in1k", 224),
    "timm_convnext_tiny": Backbone("timm/convnext_tiny.fb_in22k", 128),
    "timm_dinov2_small": Backbone("timm/vit_small_patch14_dinov2.lvd142m", 126),
}


@functools.cache
def import_timm() -> Any:
    """timm, also where torchvision's compiled operators do not fit this build of PyTorch."""
    try:
        import timm
    except RuntimeError:
        # torchvision registers shapes for these two on import. timm calls neither.
        for operator in ("nms", "qnms"):
            signature = "(Tensor boxes, Tensor scores, float threshold) -> Tensor"
            torch.library.define(f"torchvision::{operator}", signature)
        for module in [name for name in sys.modules if name.startswith(("timm", "torchvision"))]:
            del sys.modules[module]
        import timm
    return timm


def create_twin(name: str, *, size: int, num_classes: int | None = None) -> nn.Module:
    """timm's own network and weights for an id or a folder, for inputs [N, 3, size, size]."""
    from cifar_jax.models.hub import read_config

    options: dict[str, Any] = {} if num_classes is None else {"num_classes": num_classes}
    if patch := re.search(r"_patch(\d+)_", read_config(name)["architecture"]):
        # timm resizes its table of positions once, on loading, for the padded side.
        padded = size + -size % int(patch[1])
        options |= {"img_size": padded, "dynamic_img_pad": True, "dynamic_img_size": padded != size}
    source = "local-dir" if Path(name).is_dir() else "hf-hub"
    return import_timm().create_model(f"{source}:{name}", pretrained=True, **options)


def fold_batch_norm(net: nn.Module) -> nn.Module:
    """Folds each BatchNorm of a timm ResNet in evaluation mode into the convolution before it."""
    for module in list(net.modules()):
        for (first, conv), (second, norm) in itertools.pairwise(list(module.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(module, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(module, second, nn.Identity())
    return net
