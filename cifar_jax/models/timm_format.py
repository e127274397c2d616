"""Translates timm's networks into ours: their options, and their arrays' names and layouts.

Sizes are read from the arrays. What the arrays cannot show, such as an activation, follows from
the architecture's name, so only names that are known to compute as our modules do are taken.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from cifar_jax.errors import UserError

Arrays = dict[str, np.ndarray]
Config = Mapping[str, Any]

# Arguments to timm's constructors that show in the arrays, or do not change a prediction.
HARMLESS_ARGUMENTS = {
    *("layers", "channels", "stem_width", "base_width", "cardinality", "depths", "dims"),
    *("depth", "embed_dim", "num_heads", "mlp_ratio", "patch_size", "img_size", "reg_tokens"),
    *("init_values", "ls_init_value", "conv_mlp", "no_embed_class", "num_classes", "in_chans"),
    *("drop_rate", "drop_path_rate", "dynamic_img_size", "dynamic_img_pad", "strict_img_size"),
}


def _count(arrays: Arrays, pattern: str) -> int:
    """How many of the names `pattern.format(0)`, `pattern.format(1)`, ... there are."""
    return next(n for n in itertools.count() if pattern.format(n) not in arrays)


def _resnet(arrays: Arrays, config: Config) -> dict[str, Any]:
    bottleneck = "layer1.0.conv3.weight" in arrays
    outputs = [len(arrays[f"layer{n}.0.bn{2 + bottleneck}.bias"]) for n in (1, 2, 3, 4)]
    widths = [channels // 4 for channels in outputs] if bottleneck else outputs
    inner, group_size = arrays["layer1.0.conv2.weight"].shape[:2]
    stem = ["conv1"] if "conv1.weight" in arrays else ["conv1.0", "conv1.3", "conv1.6"]
    return {
        "block": "bottleneck" if bottleneck else "basic",
        "depths": [_count(arrays, f"layer{n}.{{}}.conv1.weight") for n in (1, 2, 3, 4)],
        "widths": widths,
        "stem_widths": [len(arrays[f"{layer}.weight"]) for layer in stem],
        "large_stem": True,
        "pool_shortcut": "layer2.0.downsample.2.weight" in arrays,
        "groups": inner // group_size,
        "inner_width": inner / widths[0],
    }


def _resnet_layers(arrays: Arrays) -> Arrays:
    """Renames the layers whose names depend on the variant, and drops BatchNorm's counters."""
    stem_norm = "stem.norm1." if "conv1.weight" in arrays else "stem.norm3."
    conv = 1 if "layer2.0.downsample.2.weight" in arrays else 0  # A pool may come before it.
    return {
        re.sub(r"^bn1\.", stem_norm, name)
        .replace(f"downsample.{conv}", "shortcut_conv")
        .replace(f"downsample.{conv + 1}", "shortcut_norm"): array
        for name, array in arrays.items()
        if not name.endswith("num_batches_tracked")
    }


def _vit(arrays: Arrays, config: Config) -> dict[str, Any]:
    features, _, patch, _ = arrays["patch_embed.proj.weight"].shape
    clip = "_clip_" in config["architecture"]
    size = config["architecture"].split("_")[1]
    return {
        "patch": patch,
        "grid": math.isqrt(arrays["pos_embed"].shape[1]),
        "token_size": features,
        "depth": _count(arrays, "blocks.{}.norm1.weight"),
        "heads": (config.get("model_args") or {}).get("num_heads", VIT_HEADS[size]),
        "hidden": len(arrays["blocks.0.mlp.fc1.bias"]),
        "registers": arrays["reg_token"].shape[1] if "reg_token" in arrays else 0,
        "layer_scale": "blocks.0.ls1.gamma" in arrays,
        "pre_norm": clip,
        "quick_gelu": "_quickgelu_" in config["architecture"],
        "epsilon": 1e-5 if clip else 1e-6,
    }


def _vit_embedding(arrays: Arrays) -> Arrays:
    """Joins the learnt tokens with their positions, which leaves a square table of the others."""
    arrays = dict(arrays)
    learnt = [arrays.pop(name)[0] for name in ("cls_token", "reg_token") if name in arrays]
    tokens, positions = np.concatenate(learnt), arrays.pop("pos_embed")[0]
    grid = math.isqrt(len(positions))
    if extra := len(positions) - grid**2:
        tokens = tokens + positions[:extra]
    kernel = arrays["patch_embed.proj.weight"]
    return arrays | {
        "embedding.tokens": tokens,
        "embedding.positions": positions[extra:].reshape(grid, grid, -1),
        "patch_embed.proj.weight": kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1),
    }


def _convnext(arrays: Arrays, config: Config) -> dict[str, Any]:
    stages = range(_count(arrays, "stages.{}.blocks.0.norm.bias"))
    return {
        "depths": [_count(arrays, f"stages.{n}.blocks.{{}}.norm.bias") for n in stages],
        "widths": [len(arrays[f"stages.{n}.blocks.0.norm.bias"]) for n in stages],
        "patch": arrays["stem.0.weight"].shape[-1],
        "response_norm": "stages.0.blocks.0.mlp.grn.bias" in arrays,
    }


def _convnext_perceptrons(arrays: Arrays) -> Arrays:
    """The smaller nets keep their dense layers as 1x1 convolutions."""
    return {
        name: array.reshape(array.shape[:2]) if ".mlp.fc" in name else array
        for name, array in arrays.items()
    }


class Family(NamedTuple):
    model: str  # our name for it
    architectures: str  # a pattern for timm's names
    pool: str  # timm's name for how the features are taken
    options: Callable[[Arrays, Config], dict[str, Any]]
    rearrange: Callable[[Arrays], Arrays]
    renames: dict[str, Any]  # patterns and their replacements, applied in turn


VIT_HEADS = {"tiny": 3, "xsmall": 4, "small": 6, "medium": 8, "betwixt": 10, "base": 12}
VIT_HEADS |= {"large": 16, "huge": 16}

FAMILIES = (
    Family(
        "resnet18",
        r"resnet\d+[cdst]?|wide_resnet\d+_2|resnext\d+d?_\d+x\d+d",
        "avg",
        _resnet,
        _resnet_layers,
        {
            r"^conv1\.([036])\.": lambda m: f"stem.conv{int(m[1]) // 3 + 1}.",
            r"^conv1\.([14])\.": lambda m: f"stem.norm{int(m[1]) // 3 + 1}.",
            r"^conv1\.": "stem.conv1.",
            r"^layer(\d)\.": lambda m: f"block{int(m[1]) - 1}_",
            r"\.bn(\d)\.": r".norm\1.",
            r"^fc\.": "head.",
        },
    ),
    Family(
        "vit",
        rf"(vit|deit3?)_({'|'.join(VIT_HEADS)})_patch\d+_((clip_(quickgelu_)?)?\d+|(reg4_)?dinov2)",
        "token",
        _vit,
        _vit_embedding,
        {
            r"^patch_embed\.proj": "embedding.patches",
            r"^norm_pre": "first_norm",
            r"^blocks\.": "block",
            r"attn\.qkv": "qkv",
            r"attn\.proj": "projection",
            r"mlp\.fc1": "expand",
            r"mlp\.fc2": "contract",
            r"ls(\d)\.gamma": r"scale\1",
        },
    ),
    Family(
        "convnext",
        r"convnext(v2)?_(atto|femto|pico|nano|tiny|small|base|large|xlarge|huge)",
        "avg",
        _convnext,
        _convnext_perceptrons,
        {
            r"^stem\.0": "stem.conv",
            r"^stem\.1": "stem.norm",
            r"^stages\.(\d)\.downsample\.0": r"downsample\1.norm",
            r"^stages\.(\d)\.downsample\.1": r"downsample\1.conv",
            r"^stages\.(\d)\.blocks\.": r"block\1_",
            r"conv_dw": "depthwise",
            r"mlp\.fc1": "expand",
            r"mlp\.fc2": "contract",
            r"mlp\.grn": "response_norm",
            r"gamma": "scale",
            r"^head\.norm": "norm",
            r"^head\.fc": "head",
        },
    ),
)


def find_family(name: str, config: Config) -> Family:
    """The family that computes what timm would for this config.json, or a `UserError`."""
    architecture = str(config["architecture"])
    family = next((f for f in FAMILIES if re.fullmatch(f.architectures, architecture)), None)
    if family is None:
        raise UserError(
            f"{name} has the architecture {architecture}, which is not supported. Choose a plain "
            "ResNet, ResNeXt, ViT, DeiT, DINOv2 or ConvNeXt; docs/pretrained.md lists them."
        )
    pool = ("global_pool", config.get("global_pool", family.pool))
    changed = {
        f"{key}={value!r}"
        for key, value in (pool, *(config.get("model_args") or {}).items())
        if key not in HARMLESS_ARGUMENTS and (key, value) != ("global_pool", family.pool)
    }
    if changed:
        raise UserError(
            f"{name} is a {architecture} with {', '.join(sorted(changed))}, which is not "
            "supported. Choose weights for the standard form of that architecture."
        )
    return family


def translate(family: Family, arrays: Arrays) -> dict[tuple[str, ...], np.ndarray]:
    """The arrays in Flax's layouts, by their paths in our variables."""
    translated = {}
    for name, array in family.rearrange(arrays).items():
        for pattern, replacement in family.renames.items():
            name = re.sub(pattern, replacement, name)
        *layer, leaf = name.split(".")
        collection = "batch_stats" if leaf.startswith("running_") else "params"
        if leaf == "weight":
            leaf = "scale" if array.ndim == 1 else "kernel"
            # PyTorch has [out, in, height, width], and Flax [height, width, in, out].
            array = array.transpose(2, 3, 1, 0) if array.ndim == 4 else array.T
        translated[collection, *layer, leaf.removeprefix("running_")] = array
    return translated
