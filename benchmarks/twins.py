"""Loss curves of our nets and their PyTorch twins, from equal weights and batches.

python -m benchmarks.twins --data cifar-10-batches-py
Dropout is off. If the curves agree, a slow start lies in the recipe, not in our kernels.
"""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch

from benchmarks import report, torch_nets
from cifar_jax import parallel
from cifar_jax.config import input_size
from cifar_jax.config.recipes import get_config
from cifar_jax.data import load_dataset
from cifar_jax.models import create_model
from cifar_jax.optim import create_optimizer
from cifar_jax.training.losses import LOSSES

Batches = list[tuple[np.ndarray, np.ndarray]]  # standardised images, and one-hot targets
WINDOW = 25  # steps in each printed mean


class Case(NamedTuple):
    recipe: str
    weights: str  # whose initial weights both sides get; PyTorch's are also Torch7's


CASES = (Case("very_deep", "ours"), Case("very_deep", "PyTorch's"), Case("vgg_bn_drop", "ours"))


def paired(params: Any, net: Any) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each of our arrays as its layer and key, with the twin's tensor seen in our layout."""
    kinds: dict[str, Any] = {"Conv": torch.nn.Conv2d, "Dense": torch.nn.Linear}
    kinds["BatchNorm"] = torch.nn.modules.batchnorm._BatchNorm
    channels = [layer for layer in net if isinstance(layer, torch.nn.Conv2d)][-1].out_channels
    for kind, twin in kinds.items():
        for number, layer in enumerate(each for each in net if isinstance(each, twin)):
            own, weight = params.get(f"{kind}_{number}", params["head"]), layer.weight.data
            if kind == "Conv":
                weight = weight.permute(2, 3, 1, 0)
            elif kind == "Dense" and number == 0:  # PyTorch flattens a map channel by channel
                weight = weight.view(len(weight), channels, -1).permute(2, 1, 0)
            elif kind == "Dense":
                weight = weight.t()
            yield own, "scale" if kind == "BatchNorm" else "kernel", weight
            yield own, "bias", layer.bias.data


def curves(case: Case, precision: str, batches: Batches) -> dict[str, list[float]]:
    config, size = get_config(case.recipe), batches[0][0].shape[1]
    model = create_model(config.model.name, num_classes=10, dtype=precision, dropout=0.0)
    variables = jax.jit(lambda: model.init(jax.random.key(0), batches[0][0], train=False))()
    variables = jax.tree.map(np.array, variables)
    torch.manual_seed(0)
    net = torch_nets.create_net(config.model.name, num_classes=10, size=size)
    net = torch.nn.Sequential(*(each for each in net if not isinstance(each, torch.nn.Dropout)))
    for own, key, tensor in paired(variables["params"], net):
        if case.weights == "ours":
            tensor.copy_(torch.from_numpy(own[key]).view(tensor.shape))
        else:
            own[key] = tensor.numpy().reshape(own[key].shape).copy()
    return {
        "ours": ours(config, model, variables, batches),
        "PyTorch": theirs(config, net, precision, batches),
    }


def ours(config: Any, model: Any, variables: Any, batches: Batches) -> list[float]:
    optimizer = create_optimizer(**config.optimizer)

    @jax.jit
    def step(params: Any, state: Any, images: Any, targets: Any) -> Any:
        def loss(params: Any) -> jax.Array:
            given = {**variables, "params": params}
            logits, _ = model.apply(given, images, train=True, mutable=["batch_stats"])
            return LOSSES[config.loss.name](logits, targets).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, value

    params, losses = variables["params"], []
    state = optimizer.init(params)
    for images, targets in batches:
        params, state, value = step(params, state, images, targets)
        losses.append(float(value))
    return losses


def theirs(config: Any, net: torch.nn.Module, precision: str, batches: Batches) -> list[float]:
    rate, nesterov = config.optimizer.learning_rate, config.optimizer.name == "nesterov"
    options = {"momentum": 0.9, "nesterov": nesterov, "weight_decay": config.optimizer.l2}
    net = net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer, losses = torch.optim.SGD(net.parameters(), rate, **options), []
    for images, targets in batches:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            logits = net(torch.from_numpy(images).permute(0, 3, 1, 2)).float()
        wanted = torch.from_numpy(targets)
        if config.loss.name == "squared_error":
            loss = torch.nn.functional.mse_loss(logits.softmax(-1), wanted)
        else:
            loss = torch.nn.functional.cross_entropy(logits, wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def read_batches(source: str, recipe: str, steps: int) -> Batches:
    config, train = get_config(recipe), load_dataset(source, 32).train
    assert train is not None
    start = (32 - input_size(config)) // 2
    centre = slice(start, start + input_size(config))
    rows = np.random.default_rng(0).integers(len(train), size=(steps, config.train.batch_size))
    one_hot = np.eye(10, dtype=np.float32)
    return [
        ((train.take(own)[:, centre, centre].astype("f4") - 120) / 64, one_hot[train.labels[own]])
        for own in rows
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10", metavar="SOURCE")
    parser.add_argument("--steps", type=report.above_zero(int), default=200)
    args = parser.parse_args()
    parallel.prepare()
    starts, rows = range(0, args.steps, WINDOW), []
    for case in CASES:
        batches = read_batches(args.data, case.recipe, args.steps)
        for precision in ("float32", "bfloat16"):
            report.progress(f"{case.recipe} from {case.weights} in {precision} ...")
            for side, losses in curves(case, precision, batches).items():
                means = [losses[0], *(np.mean(losses[i : i + WINDOW]) for i in starts)]
                rows.append([*case, precision, side, *(f"{mean:.4f}" for mean in means)])
    header = ["Recipe", "Weights", "Precision", "Side", "First", *(f"From {i + 1}" for i in starts)]
    print(report.table(header, rows, labels=4))


if __name__ == "__main__":
    report.run_main(main)
