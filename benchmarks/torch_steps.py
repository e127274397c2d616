"""PyTorch's side: a bare training step and prediction from pixels, each as fast as it goes."""

import copy
import gc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.backbones import fold_batch_norm
from benchmarks.ours import RATE
from benchmarks.timing import Work
from cifar_jax.errors import UserError
from cifar_jax.optim import NEWTON_SCHULZ
from cifar_jax.transforms.preprocess import Preprocess
from cifar_jax.transforms.views import ViewSet


class Mode(NamedTuple):
    """One way to run PyTorch."""

    device: str
    precision: str = "float32"
    channels_last: bool = False
    compiled: bool = False

    def __str__(self) -> str:
        return self.precision + " channels-last" * self.channels_last + " compiled" * self.compiled

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.precision)

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format

    def place(self, net: nn.Module) -> nn.Module:
        return copy.deepcopy(net).to(self.device, memory_format=self.layout)  # type: ignore[call-overload]

    def compile(self, function: Callable[..., Any], *, graphs: bool = True) -> Callable[..., Any]:
        if not self.compiled:
            return function
        mode = "reduce-overhead" if graphs and self.device == "cuda" else None
        return torch.compile(function, mode=mode, dynamic=False)

    def work(self, function: Callable[[], object]) -> Work:
        def work(times: int) -> None:
            for _ in range(times):
                if self.compiled:
                    torch.compiler.cudagraph_mark_step_begin()
                function()
            if self.device == "cuda":
                torch.cuda.synchronize()

        if self.compiled:
            work(3)  # CUDA graphs are recorded only after some runs
        return work


def modes(platform: str, precision: str, *, compiled: bool) -> list[Mode]:
    """All in `precision`: the default layout; then channels-last; then that, compiled."""
    device = "cpu" if platform == "cpu" else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(
            f"JAX runs on a {platform} and PyTorch does not. "
            "Install PyTorch for CUDA, or set JAX_PLATFORMS=cpu."
        )
    torch.backends.cudnn.benchmark = True
    fast = Mode(device, precision, channels_last=True)
    return [Mode(device, precision), fast, *[fast._replace(compiled=True)] * compiled]


class Training:
    """A net with the loss, optimizer, clipping and averaging of `settings` (dotted keys).

    Its batch is already augmented, normalised and on the device.
    """

    def __init__(self, net: nn.Module, mode: Mode, settings: Mapping[str, Any]) -> None:
        self.net, self.mode, self.settings = mode.place(net), mode, settings
        self.weights = [weight for weight in self.net.parameters() if weight.requires_grad]
        self.average = [w.detach().clone() for w in self.weights if settings.get("train.ema")]
        self.optimizers = self._optimizers()
        self._loss = mode.compile(self._plain_loss)

    def gradients(self, batch_size: int, size: int, classes: int) -> Callable[[], None]:
        """A forward and a backward pass over one batch."""
        images = torch.randn(batch_size, 3, size, size, device=self.mode.device)
        images = images.to(self.mode.dtype, memory_format=self.mode.layout)
        labels = torch.randint(classes, (batch_size,), device=self.mode.device)

        def passes() -> None:
            for weight in self.weights:
                weight.grad = None
            self._loss(images, labels).backward()

        return passes

    @torch.no_grad()
    def update(self) -> None:
        if clip_norm := self.settings.get("optimizer.clip_norm"):
            nn.utils.clip_grad_norm_(self.weights, clip_norm, foreach=True)
        for optimizer in self.optimizers:
            optimizer.step()
        if self.average:
            torch._foreach_lerp_(self.average, list(self.weights), 1 - self.settings["train.ema"])

    def steps(self, batch_size: int, size: int, classes: int) -> Work:
        gradients = self.gradients(batch_size, size, classes)

        def step() -> None:
            gradients()
            self.update()

        return self.mode.work(step)

    def _plain_loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        mode = self.mode
        with torch.autocast(mode.device, mode.dtype, enabled=mode.precision != "float32"):
            logits = self.net(images).float()
        if self.settings.get("loss.name") == "squared_error":
            targets = functional.one_hot(labels, logits.shape[1]).float()
            return functional.mse_loss(logits.softmax(1), targets)
        smoothing = self.settings["loss.label_smoothing"]
        return functional.cross_entropy(logits, labels, label_smoothing=smoothing)

    def _optimizers(self) -> list[Any]:
        name, decay = self.settings["optimizer.name"], self.settings.get("optimizer.l2", 0.0)

        def sgd(weights: list[nn.Parameter]) -> Any:
            nesterov = name != "momentum"
            return torch.optim.SGD(weights, RATE, 0.9, 0, decay, nesterov, fused=True)

        if name == "muon":
            kernels = [weight for weight in self.weights if weight.ndim == 4]
            return [Muon(kernels, self.mode), sgd([w for w in self.weights if w.ndim < 4])]
        if name == "adagrad":  # on CUDA it cannot be fused, and defaults to foreach
            fused = self.mode.device == "cpu" or None
            return [torch.optim.Adagrad(self.weights, RATE, weight_decay=decay, fused=fused)]
        if name == "adamw":
            return [torch.optim.AdamW(self.weights, RATE, fused=True)]
        return [{"nesterov": sgd, "momentum": sgd}[name](self.weights)]


class Muon:
    """Three Newton-Schulz steps on convolution kernels, which `torch.optim.Muon` does not take."""

    def __init__(self, kernels: list[nn.Parameter], mode: Mode, momentum: float = 0.655) -> None:
        self.kernels, self.momentum, self.dtype = kernels, momentum, mode.dtype
        self.traces = [torch.zeros_like(kernel) for kernel in kernels]
        self._update = mode.compile(self._plain_update, graphs=False)

    def step(self) -> None:
        self._update([kernel.grad for kernel in self.kernels])

    def _plain_update(self, gradients: list[torch.Tensor]) -> None:
        a, b, c = NEWTON_SCHULZ
        for kernel, trace, gradient in zip(self.kernels, self.traces, gradients, strict=True):
            trace.mul_(self.momentum).add_(gradient)
            # Outputs first and inputs last: a view of a channels-last kernel, not a copy.
            direction = gradient.add(trace, alpha=self.momentum).permute(0, 2, 3, 1)
            x = direction.flatten(1).to(self.dtype)
            x = x / (x.norm() + 1e-7)
            for _ in range(3):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            kernel.mul_(len(kernel) ** 0.5 / kernel.norm())
            kernel.add_(x.reshape(direction.shape).permute(0, 3, 1, 2), alpha=-RATE)


def predictor(
    net: nn.Module, mode: Mode, fitted: Preprocess, views: ViewSet, size: int
) -> Callable[[np.ndarray], np.ndarray]:
    """uint8 [N, S, S, 3] to probabilities, with BatchNorm folded and the weights cast once."""
    net = mode.place(fold_batch_norm(copy.deepcopy(net).eval())).to(mode.dtype)
    preprocess = preprocessor(fitted, mode.device)
    weighted = list(zip(views.windows.tolist(), views.weights.tolist(), strict=True))

    @mode.compile
    def forward(pixels: torch.Tensor) -> Any:
        images, total = pixels.permute(0, 3, 1, 2) / 255, 0.0
        for window, weight in weighted:
            x = preprocess(take_window(images, window, size).permute(0, 2, 3, 1))
            x = x.permute(0, 3, 1, 2).to(mode.dtype).contiguous(memory_format=mode.layout)
            total = total + weight * net(x).float().softmax(1)
        return total

    @torch.inference_mode()
    def predict(pixels: np.ndarray) -> np.ndarray:
        return forward(torch.from_numpy(pixels).to(mode.device)).cpu().numpy()

    return predict


def take_window(images: torch.Tensor, window: list[int], size: int) -> torch.Tensor:
    """`take_windows` for one window of floats [N, 3, S, S]."""
    top, left, side, mirror = window
    if pad := max(0, -top, -left, max(top, left) + side - images.shape[2]):
        images = functional.pad(images, [pad] * 4, mode="reflect")
    images = images.narrow(2, top + pad, side).narrow(3, left + pad, side)
    if side != size:
        images = functional.interpolate(images, size, mode="bilinear")
    return images.flip(3) if mirror else images


def preprocessor(fitted: Preprocess, device: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """`fitted`, on floats [N, s, s, 3]."""
    arrays = {name: torch.tensor(array, device=device) for name, array in fitted.arrays().items()}

    def preprocess(x: torch.Tensor) -> torch.Tensor:
        if fitted.contrast:
            x = functional.layer_norm(x, x.shape[1:])
        x = (x - arrays["mean"]) / arrays["std"]
        return (x.flatten(1) @ arrays["whitening"]).view(x.shape) if "whitening" in arrays else x

    return preprocess


def free_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
