"""How the net changed while it trained: confusion matrices and t-SNE of its kept weights."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cifar_jax.data import Split
from cifar_jax.data.splits import stratified_sample
from cifar_jax.errors import UserError
from cifar_jax.inference.backend import chunk_size, chunks, plain
from cifar_jax.inference.net import Net
from cifar_jax.reports import classes, embedding
from cifar_jax.reports.document import Document
from cifar_jax.reports.drawing import class_labels
from cifar_jax.runs.checkpoints import Checkpoints

logger = logging.getLogger(__name__)

MOST_IMAGES = 2000
MOST_EMBEDDED = 1000


def sections(
    document: Document, net: Net, checkpoints: Checkpoints, images: Split, drawn: np.ndarray
) -> dict[str, Any]:
    """The figures of each kept epoch, on a sample of the `images` of the `drawn` classes."""
    sample = _sample(images.subset(np.isin(images.labels, drawn)), MOST_IMAGES)
    embedded = _sample(sample, MOST_EMBEDDED)
    kept = checkpoints.kept_epochs() if len(sample) else []
    confusions, maps = [], []
    for epoch, earlier in _nets(net, checkpoints, kept):
        logger.info("Drawing epoch %d.", epoch)
        predicted = _each(lambda net, pixels: plain(net, pixels).argmax(-1), earlier, sample)
        title = f"Epoch {epoch}: {np.mean(predicted == sample.labels):.1%} right"
        png = classes.confusion_png(sample.labels, predicted, drawn, net.class_names, title)
        confusions.append(document.add(f"confusion-epoch-{epoch:03}", png))
        if epoch in start_middle_end(kept) and (png := _map(earlier, embedded, f"Epoch {epoch}")):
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


def _map(net: Net, sample: Split, title: str) -> bytes:
    """A PNG, or nothing if there is none to draw."""
    if len(sample) < embedding.LEAST_IMAGES:
        return b""
    try:
        points = embedding.embed(_each(Net.features, net, sample))
    except UserError as error:  # a user's model may have no head to take features from
        logger.warning("Leaving out t-SNE. %s", error)
        return b""
    return embedding.draw_embedding(points, sample.labels, class_labels(net.class_names), title)


def _each(function: Callable[[Net, np.ndarray], np.ndarray], net: Net, split: Split) -> np.ndarray:
    size = chunk_size(split.image_size, len(net.class_names))
    return np.concatenate([function(net, split.take(rows)) for rows in chunks(len(split), size)])


def _sample(split: Split, most: int) -> Split:
    return split.subset(stratified_sample(split.labels, most)) if len(split) > most else split
