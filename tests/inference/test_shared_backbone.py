import dataclasses

import jax
import numpy as np
from datasets import pixels

import cifar_jax
from cifar_jax.inference.ensemble import Member, Views
from cifar_jax.inference.net import Net
from cifar_jax.inference.shared_backbone import share_backbone


def halved(net, layer):
    params = net.variables["params"]
    params = {**params, layer: jax.tree.map(lambda x: x / 2, params[layer])}
    return dataclasses.replace(net, variables={**net.variables, "params": params}, temperature=2.0)


def ensemble(nets):
    return cifar_jax.Run((), tuple(Member(n, Views("mirror")) for n in nets), nets[0].class_names)


def test_heads_on_one_backbone_run_it_once_for_each_view(tiny_run, digits, monkeypatch):
    images, (net,) = pixels(digits.test)[:103], tiny_run.nets
    nets = [net, halved(net, "head")]
    calls, features = [], Net.features
    monkeypatch.setattr(Net, "features", lambda *given: calls.append(1) or features(*given))
    shared = ensemble(share_backbone(nets))
    for _ in range(2):
        np.testing.assert_allclose(
            shared.predict(images), ensemble(nets).predict(images), atol=1e-5
        )
        images[:] = images[::-1]  # the same array, with other pictures
    assert len(calls) == 4


def test_nets_that_differ_below_the_head_share_nothing(tiny_run):
    (net,) = tiny_run.nets
    layer = next(name for name in net.variables["params"] if name != "head")
    nets = [net, halved(net, layer)]
    assert share_backbone(nets) is nets
