"""The lines that tell a person what is being trained, and how each epoch went."""

import logging

import numpy as np

from cifar_jax.runs.folder import RunFolder
from cifar_jax.runs.history import Epoch
from cifar_jax.training.setup import Plan

logger = logging.getLogger(__name__)

MOST_CLASSES_SHOWN = 20


def announce(plan: Plan, folder: RunFolder) -> None:
    config, data = plan.config, plan.data
    splits = {"train": data.train, "val": data.val, "test": data.test}
    sizes = ", ".join(f"{len(split or ()):,} {name}" for name, split in splits.items())
    side, names = config.data.image_size, data.class_names
    logger.info(
        "Data: %s: %s; %d classes, %dx%d", config.data.source, sizes, len(names), side, side
    )
    counts = np.bincount(data.train.labels[data.train.labels >= 0], minlength=len(names))
    shown = [f"{name} {count:,}" for name, count in zip(names, counts, strict=True)]
    if len(shown) > MOST_CLASSES_SHOWN:
        shown[MOST_CLASSES_SHOWN:] = [f"and {len(shown) - MOST_CLASSES_SHOWN:,} more"]
    logger.info("Classes, with their training images: %s", ", ".join(shown))
    logger.info("Model: %s, %s parameters", config.model.name, f"{plan.parameters:,}")
    work = ["a fitted head"] * config.train.fit_head
    if plan.total_steps:
        work.append(f"up to {plan.total_steps:,} steps of {plan.order.batch_size} images")
        work[-1] += f" in {plan.microbatches} microbatches" * (plan.microbatches > 1)
    logger.info("Run: %s, %s", folder.path, ", then ".join(work))


def log_epoch(epoch: Epoch) -> None:
    """A callback."""
    fields = [f"Epoch {epoch['epoch']}" + " (cut short)" * epoch.get("partial", False)]
    for split in ("train", "val"):
        if epoch[f"{split}_loss"] is not None:
            loss, accuracy = epoch[f"{split}_loss"], epoch[f"{split}_accuracy"]
            fields.append(f"{split} loss {loss:.4f} accuracy {accuracy:.2%}")
    if epoch["step"]:
        fields.append(f"rate {epoch['learning_rate']:.3g}")
        fields.append(f"{epoch['images_per_second']:,.0f} images/s")
    logger.info("%s", " | ".join(fields))
