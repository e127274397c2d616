"""A process that exits as soon as its first training step is done, to be timed from outside.

python -m benchmarks.first_step cifar_jax LAUNCH_FLAGS...
python -m benchmarks.first_step torch SOURCE
"""

import os
import sys


def ours(flags: list[str]) -> None:
    from cifar_jax.cli import main as cli
    from cifar_jax.training import loop

    loop.net_of = lambda *_: os._exit(0)  # type: ignore[assignment]
    cli.main([*flags, "--config.train.max_steps=1"])
    sys.exit("The run ended without reporting a step.")


def pytorch(source: str) -> None:
    """A plain script's start: import, read all the pixels, build `vgg`, take a step."""
    import numpy as np
    import torch

    from benchmarks.torch_nets import create_net
    from cifar_jax.data import load_dataset

    device = "cuda" if torch.cuda.is_available() else "cpu"
    data = load_dataset(source, 32)
    assert data.train is not None
    pixels = torch.from_numpy(data.train.take(np.arange(len(data.train)))).to(device)
    labels = torch.tensor(data.train.labels[:100], dtype=torch.long, device=device)
    net = create_net("vgg", num_classes=len(data.class_names), size=32).to(device)
    optimizer = torch.optim.SGD(net.parameters(), 0.02, 0.9, nesterov=True)
    logits = net(pixels[:100].permute(0, 3, 1, 2) / 127.5 - 1)
    loss = torch.nn.functional.cross_entropy(logits, labels)
    loss.backward()
    optimizer.step()
    loss.item()
    os._exit(0)


if __name__ == "__main__":
    if sys.argv[1] == "torch":
        pytorch(sys.argv[2])
    else:
        ours(sys.argv[2:])
