"""How the net changed while it trained: confusion matrices and t-SNE of its kept weights."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from cifar_jax.data import Split
from cifar_jax.data.splits import stratified_sample
from cifar_jax.errors import UserError
from cifar_jax.inference.backbone import Backbone
from cifar_jax.inference.backend import chunk_size, chunks, plain
from cifar_jax.inference.net import Net
from cifar_jax.models.head import apply_head
from cifar_jax.reports import classes, embedding
from cifar_jax.reports.document import Document
from cifar_jax.reports.drawing import class_labels
from cifar_jax.runs.checkpoints import Checkpoints
from cifar_jax.runs.folder import RunFolder

logger = logging.getLogger(__name__)

MOST_IMAGES = 2000
MOST_EMBEDDED = 1000


def sections(
    document: Document, net: Net, folder: RunFolder, images: Split, drawn: np.ndarray
) -> dict[str, Any]:
    """The figures of each kept epoch, on a sample of the `images` of the `drawn` classes."""
    sample = _sample(images.subset(np.isin(images.labels, drawn)), MOST_IMAGES)
    embedded = _sample(sample, MOST_EMBEDDED)
    checkpoints = Checkpoints(folder.path, folder.config().train.select)
    pretrained = bool(folder.record().get("architecture"))
    kept = checkpoints.kept_epochs() if len(sample) else []
    confusions, maps, shown = [], [], np.empty(0)
    for epoch, earlier in _nets(net, checkpoints, kept):
        logger.info("Drawing epoch %d.", epoch)
        predicted = _predicted(earlier, sample, pretrained)
        title = f"Epoch {epoch}: {np.mean(predicted == sample.labels):.1%} right"
        png = classes.confusion_png(sample.labels, predicted, drawn, net.class_names, title)
        confusions.append(document.add(f"confusion-epoch-{epoch:03}", png))
        if epoch not in start_middle_end(kept) or len(embedded) < embedding.LEAST_IMAGES:
            continue
        features = _features(earlier, embedded, pretrained)
        if features.size and not np.array_equal(features, shown):  # a frozen backbone has one map
            shown, names = features, class_labels(net.class_names)
            points = embedding.embed(features)
            png = embedding.draw_embedding(points, embedded.labels, names, f"Epoch {epoch}")
            maps.append(document.add(f"tsne-epoch-{epoch:03}", png))
    return {"count": len(sample), "embedded": len(embedded), "confusions": confusions, "maps": maps}


def start_middle_end(epochs: list[int]) -> set[int]:
    halfway = (epochs[0] + epochs[-1]) / 2
    return {epochs[0], min(epochs, key=lambda epoch: abs(epoch - halfway)), epochs[-1]}


def _nets(net: Net, checkpoints: Checkpoints, epochs: list[int]) -> Iterator[tuple[int, Net]]:
    for epoch in epochs:
        try:
            variables = checkpoints.weights(epoch)
        except UserError as error:  # a live run thins its checkpoints meanwhile
            logger.warning("Leaving out epoch %d. %s", epoch, error)
            continue
        yield epoch, dataclasses.replace(net, variables=variables)


def _predicted(net: Net, split: Split, pretrained: bool) -> np.ndarray:
    """Each image's class [N]. A pretrained backbone is slow, but its features are often cached."""
    parts = chunks(len(split), chunk_size(split.image_size, len(net.class_names)))
    if pretrained:
        features = Backbone(net).features(split)
        scores = (np.asarray(apply_head(net.model, net.variables, features[p])) for p in parts)
    else:
        scores = (plain(net, split.take(part)) for part in parts)
    return np.concatenate([part.argmax(-1) for part in scores])


def _features(net: Net, split: Split, pretrained: bool) -> np.ndarray:
    """[N, F], or nothing for a user's model that has no head to take them from."""
    if pretrained:
        return Backbone(net).features(split)
    try:
        parts = chunks(len(split), chunk_size(split.image_size))
        return np.concatenate([net.features(split.take(part)) for part in parts])
    except UserError as error:
        logger.warning("Leaving out t-SNE. %s", error)
        return np.empty(0)


def _sample(split: Split, most: int) -> Split:
    return split.subset(stratified_sample(split.labels, most)) if len(split) > most else split
