"""From run folders to the members of a `Run`. Unlike `run.py`, this file imports JAX."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import cast

from ml_collections import ConfigDict

from cifar_jax import plugins
from cifar_jax.config import assign, input_size
from cifar_jax.config.settings import check
from cifar_jax.errors import UserError
from cifar_jax.inference.calibration import Calibration, fingerprint, trained_views
from cifar_jax.inference.ensemble import Member, Views
from cifar_jax.inference.net import Net, build_model
from cifar_jax.inference.shared_backbone import share_backbone
from cifar_jax.models import named_code
from cifar_jax.parallel import Devices
from cifar_jax.runs import probes
from cifar_jax.runs.checkpoints import Checkpoints
from cifar_jax.runs.folder import RunFolder
from cifar_jax.transforms.preprocess import Preprocess

logger = logging.getLogger(__name__)


def load_members(
    folder: RunFolder,
    *,
    checkpoint: str | int,
    precision: str | None,
    trusted: Sequence[str],
    devices: int,
) -> list[Member]:
    """The folder's net, or those of its folds and seeds. The options are those of `load`."""
    check("devices", devices)
    members = []
    for leaf in _usable_leaves(folder):
        config = leaf.config()
        if precision is not None:
            assign(config, "precision", precision)
        _refuse_unnamed_code(leaf, config, trusted)
        net = _load_net(leaf, config, checkpoint, Devices.select(devices).local)
        members.append(calibrated(Member(net, Views(), leaf, config)))
    if not config.train.fit_head:
        return members
    nets = share_backbone([cast(Net, member.backend) for member in members])
    return [member._replace(backend=net) for member, net in zip(members, nets, strict=True)]


def calibrated(member: Member) -> Member:
    """The member with the views and the temperature that its folder holds now."""
    net, folder, config = member.backend, member.folder, member.config
    assert isinstance(net, Net) and folder and config
    views, temperature = recipe_views(config), 1.0
    if saved := Calibration.read(folder.path):
        views = dataclasses.replace(views, name=saved.views, mirrored=saved.mirrored)
        if saved.weights == fingerprint(net.variables):  # else it is another epoch's
            temperature = saved.temperature
    return member._replace(backend=dataclasses.replace(net, temperature=temperature), views=views)


def recipe_views(config: ConfigDict) -> Views:
    """The views to use before any has been tried on held-out images."""
    views = Views(config.predict.views, confident=config.predict.confident)
    return trained_views(views, config.augment) if config.predict.choose_views else views


def _usable_leaves(folder: RunFolder) -> list[RunFolder]:
    leaves = folder.leaves()
    ready = [leaf for leaf in leaves if Checkpoints(leaf.path, "accuracy").steps()]
    planned = len(leaves)
    if folder.has_record():  # its settings also name the members that have not begun
        config = folder.config()
        planned = config.seeds * ((config.data.fold is None and config.data.folds) or 1)
    if 0 < len(ready) < planned:
        message = "Only %d of the %d runs in %s have a checkpoint yet."
        logger.warning(message, len(ready), planned, folder.path)
    return ready or leaves


def _refuse_unnamed_code(folder: RunFolder, config: ConfigDict, trusted: Sequence[str]) -> None:
    code = [name for name in named_code(config.model) if not plugins.was_given(name)]
    if not set(code) <= set(trusted):
        flags = " ".join(f"--model={name}" for name in code)
        raise UserError(
            f"{folder.path} uses {' and '.join(code)}, and loading imports no code unasked. "
            f"If you trust it, pass {flags}, or model={code if code[1:] else code[0]!r} in Python."
        )


def _load_net(
    folder: RunFolder, config: ConfigDict, checkpoint: str | int, devices: Devices
) -> Net:
    record, dtype = folder.record(), devices.dtype(config.precision)
    class_names = tuple(record["class_names"])
    model = build_model(config, len(class_names), dtype, record.get("architecture"))
    probes.check_model(folder, model, input_size(config))
    return Net(
        model=model,
        variables=Checkpoints(folder.path, config.train.select).weights(checkpoint),
        preprocess=Preprocess.restore(folder.preprocess_arrays(), **config.preprocess),
        class_names=class_names,
        decoding=folder.decoding(),
        input_size=input_size(config),
        devices=devices,
    )
