"""Each model family in PyTorch, layer for layer. Initial weights are PyTorch's own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

Layers = list[nn.Module]
ACTIVATIONS = {"silu": nn.SiLU, "gelu": nn.GELU, "relu": nn.ReLU}


def create_net(name: str, *, num_classes: int, size: int, **options: Any) -> nn.Sequential:
    """The twin of `create_model(name, ...)` for inputs [N, 3, size, size]."""
    net = nn.Sequential(*NETS[name](num_classes, **options))
    with torch.no_grad():
        net.eval()(torch.zeros(1, 3, size, size))  # lazy layers learn their input sizes
    return net.train()


def parameters(net: nn.Module) -> int:
    return sum(weight.numel() for weight in net.parameters() if weight.requires_grad)


class Residual(nn.Module):
    def __init__(self, branch: Layers, shortcut: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x) + self.shortcut(x)


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.factor


def conv(
    width: int, kernel: int = 3, *, stride: int = 1, pad: int | None = None, bias: bool = True
) -> nn.Module:
    return nn.LazyConv2d(width, kernel, stride, kernel // 2 if pad is None else pad, bias=bias)


def relu() -> nn.Module:
    return nn.ReLU(inplace=True)


def global_mean() -> Layers:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]


dense, norm, pool = nn.LazyLinear, nn.LazyBatchNorm2d, nn.MaxPool2d


def vgg(classes: int) -> Layers:
    def leaky() -> nn.Module:
        return nn.LeakyReLU(0.01, inplace=True)

    layers: Layers = []
    for width in (128, 256, 512):
        layers += [conv(width), leaky(), conv(width), pool(2), leaky()]
    layers += [nn.Flatten()]
    for _ in range(2):
        layers += [nn.Dropout(0.5), dense(2048), leaky()]
    return [*layers, nn.Dropout(0.5), dense(classes)]


def small_cnn(classes: int, *, batch_norm: bool, width: float) -> Layers:
    layers: Layers = []
    for features in (32, 64, 128):
        layers += [conv(round(features * width)), *[norm()] * batch_norm, pool(2), relu()]
    layers += [nn.Flatten()]
    for features in (1024, 512):
        layers += [dense(round(features * width)), relu()]
    return [*layers, dense(classes)]


def very_deep(classes: int) -> Layers:
    layers: Layers = []
    for width, depth in ((64, 2), (128, 2), (256, 4)):
        for _ in range(depth):
            layers += [conv(width), relu()]
        layers += [pool(2), nn.Dropout(0.25)]
    layers += [nn.Flatten()]
    for _ in range(2):
        layers += [dense(1024), relu(), nn.Dropout(0.5)]
    return [*layers, dense(classes)]


def nin(classes: int) -> Layers:
    return [
        *(conv(128, 5, pad=3), relu(), conv(96, 1), relu(), pool(3, 2), nn.Dropout(0.25)),
        *(conv(192, 5), relu(), conv(256, 1), relu(), pool(3, 2), nn.Dropout(0.5)),
        *(conv(256, 5), relu(), conv(1024, 1), relu()),
        *(conv(classes, 1), relu(), *global_mean(), Scale(25)),
    ]


def vgg_bn_drop(classes: int) -> Layers:
    layers: Layers = []
    for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        layers += [conv(width), norm(), relu()]
        for _ in range(depth - 1):
            layers += [nn.Dropout(0.3 if width == 64 else 0.4), conv(width), norm(), relu()]
        layers += [pool(2, ceil_mode=True)]
    layers += [nn.Flatten(), nn.Dropout(0.5), dense(512), nn.BatchNorm1d(512), relu()]
    return [*layers, nn.Dropout(0.5), dense(classes)]


def _periscope_conv(width: int, kernel: int, **options: Any) -> Layers:
    return [conv(width, kernel, **options), nn.PReLU(width), norm()]


def periscope_slim(classes: int) -> Layers:
    return [
        *(*_periscope_conv(64, 5, stride=2, pad=0), pool(5, 2)),
        *(*_periscope_conv(96, 5), pool(5, 2)),
        *(*_periscope_conv(128, 3), pool(3, 2)),
        *(*_periscope_conv(128, 3), pool(3, 2)),
        *(nn.Flatten(), dense(512), nn.PReLU(512), nn.BatchNorm1d(512), dense(classes)),
    ]


def periscope_smarter(classes: int) -> Layers:
    return [
        *(*_periscope_conv(64, 7, pad=0), pool(3, 2)),
        *(*_periscope_conv(112, 5), pool(3, 2)),
        *(*_periscope_conv(192, 3), pool(3, 2)),
        *(*_periscope_conv(320, 3, pad=0), pool(3, 2)),
        *_periscope_conv(512, 3, pad=0),
        *(nn.Flatten(), dense(512), nn.PReLU(512), nn.Dropout(0.5), dense(classes)),
    ]


def resnet18(classes: int) -> Layers:
    def normed(width: int, kernel: int = 3, stride: int = 1) -> Layers:
        return [conv(width, kernel, stride=stride, bias=False), norm()]

    layers = [*normed(64), relu()]
    for width, first_stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        for stride in (first_stride, 1):
            shortcut = normed(width, 1, stride) if stride > 1 else []
            branch = [*normed(width, 3, stride), relu(), *normed(width)]
            layers += [Residual(branch, shortcut), relu()]
    return [*layers, *global_mean(), dense(classes)]


def wrn_28_10(classes: int) -> Layers:
    def branch(width: int, stride: int = 1) -> Layers:
        return [conv(width, stride=stride, bias=False), norm(), relu(), conv(width, bias=False)]

    layers = [conv(16, bias=False)]
    for width, stride in ((160, 1), (320, 2), (640, 2)):
        shortcut = [conv(width, 1, stride=stride, bias=False)]
        layers += [norm(), relu(), Residual(branch(width, stride), shortcut)]
        layers += [Residual([norm(), relu(), *branch(width)]) for _ in range(3)]
    return [*layers, norm(), relu(), *global_mean(), dense(classes)]


def sprint(
    classes: int,
    *,
    widths: Sequence[int] = (64, 256, 256),
    depth: int = 2,
    activation: str = "silu",
    pool_first: Sequence[int] = (),
    momentum: float = 0.6,
    stem_bias: bool = True,
) -> Layers:
    activate = ACTIVATIONS[activation]

    def unscaled_norm(width: int) -> nn.Module:
        layer = nn.BatchNorm2d(width, momentum=1 - momentum)
        layer.weight.requires_grad = False
        return layer

    stem = nn.Conv2d(3, 24, 2, bias=stem_bias)
    stem.weight.requires_grad = False
    layers: Layers = [stem, activate()]
    for block, width in enumerate(widths):
        first = [conv(width, bias=False), pool(2)]
        layers += [*(first[::-1] if block in pool_first else first), unscaled_norm(width)]
        rest: Layers = []
        for _ in range(depth - 1):
            rest += [activate(), conv(width, bias=False), unscaled_norm(width)]
        layers += [rest[0], Residual(rest[1:]), activate()] if depth > 2 else [*rest, activate()]
    head = dense(classes, bias=False)
    return [*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), Scale(1 / widths[-1]), head]


def record(classes: int) -> Layers:
    """The net of the 94% record. Its stem's bias trains for only 7 steps, so here for none."""
    stem, _, *body = sprint(classes, widths=(64, 256, 256), depth=2, activation="silu")
    return [stem.requires_grad_(False), nn.GELU(), *body]


NETS: dict[str, Callable[..., Layers]] = {
    net.__name__: net
    for net in (
        *(vgg, small_cnn, very_deep, nin, vgg_bn_drop, periscope_slim, periscope_smarter),
        *(resnet18, wrn_28_10, sprint, record),
    )
}
