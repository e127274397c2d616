"""Every setting: its default and the values it may take. docs/config.md says what each means."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cifar_jax.errors import UserError, suggest

# A rate at which each optimizer trains all our nets, with BatchNorm or without.
LEARNING_RATES = {
    "nesterov": 0.02,
    "momentum": 0.02,
    "sgd": 0.05,
    "adagrad": 0.02,
    "rmsprop": 3e-4,
    "adam": 3e-4,
    "adamw": 3e-4,
    "muon": 0.01,
}
SCHEDULES = ("constant", "linear", "cosine", "exponential", "step", "inverse_time", "plateau")
VIEWS = ("plain", "mirror", "shifts", "crops18", "crops36")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
COMBINATIONS = ("mean", "median")
DOWNLOADS = ("cifar10", "cifar100")
NAMED_SOURCES = (*DOWNLOADS, "digits")
MAX_IMAGE_SIZE = 1024


class Setting(NamedTuple):
    default: Any
    kind: type
    allowed: Callable[[Any], bool] = lambda value: True
    remedy: str = ""
    choices: tuple[str, ...] = ()


def _text(default: str = "") -> Setting:
    return Setting(default, str)


def _switch(default: bool = False) -> Setting:
    return Setting(default, bool, remedy="Use true or false.")


def _choice(*choices: str) -> Setting:
    return Setting(choices[0], str, choices.__contains__, choices=choices)


def _count(default: int | None, least: int = 0, most: int = 2**31 - 1) -> Setting:
    span = f"from {least} to {most}" if most < 2**31 - 1 else f"of {least} or more, below 2^31"
    return Setting(default, int, lambda n: least <= n <= most, f"Use a whole number {span}.")


def _number(default: float | None) -> Setting:
    return Setting(default, float, lambda x: 0 <= x < math.inf, "Use a number of 0 or more.")


def _positive(default: float | None) -> Setting:
    return Setting(default, float, lambda x: 0 < x < math.inf, "Use a number above 0.")


def _fraction(default: float | None) -> Setting:
    return Setting(default, float, lambda x: 0 <= x < 1, "Use a fraction from 0 to below 1.")


def _share(default: float) -> Setting:
    return Setting(default, float, lambda x: 0 < x <= 1, "Use a fraction above 0, at most 1.")


def _shares() -> Setting:
    remedy = "List fractions above 0 and at most 1, such as 0.5,0.75."
    return Setting((), tuple, lambda xs: all(0 < x <= 1 for x in xs), remedy)


def _factors() -> Setting:
    remedy = "Give the least and the greatest factor, such as 0.7,1.3."
    return Setting((1.0, 1.0), tuple, lambda x: len(x) == 2 and 0 <= x[0] <= x[1], remedy)


SETTINGS = {
    "recipe": _text("custom"),
    "seed": _count(0),
    "seeds": _count(1, least=1),
    "devices": _count(0),
    "precision": _choice(*PRECISIONS),
    "init_from": _text(),
    "data.source": _text("cifar10"),
    "data.validation": _fraction(0.1),
    "data.limit": _count(0),
    "data.image_size": _count(32, least=4, most=MAX_IMAGE_SIZE),
    "data.fit": _choice("stretch", "pad", "crop"),
    "data.image_column": _text(),
    "data.label_column": _text(),
    "data.group_column": _text(),
    "data.unreadable": _choice("refuse", "skip"),
    "data.folds": _count(0),
    "data.fold": _count(None),
    "data.extra": _text(),
    "data.extra_slots": _count(0),
    "data.noise_slots": _count(0),
    "augment.crop": _count(0),
    "augment.random_crop": _switch(),
    "augment.pad": _count(0),
    "augment.pad_mode": _choice("reflect", "zero"),
    "augment.views": _choice(*VIEWS),
    "augment.flip": _choice("none", "random", "alternating"),
    "augment.per_batch": _switch(),
    "augment.flip_vertical": _switch(),
    "augment.rotate": _switch(),
    "augment.zoom": _share(1.0),
    "augment.hue": Setting(0.0, float, lambda x: 0 <= x <= 0.5, "Use 0 to 0.5 of a turn."),
    "augment.saturation": _factors(),
    "augment.brightness": _fraction(0.0),
    "augment.contrast": _factors(),
    "augment.probability": _share(1.0),
    "augment.trivial": _switch(),
    "augment.cutout": _count(0),
    "augment.mixup": _number(0.0),
    "augment.cutmix": _number(0.0),
    "preprocess.yuv": _switch(),
    "preprocess.contrast": _switch(),
    "preprocess.scale": _choice("channel", "unit", "signed", "feature"),
    "preprocess.zca": _switch(),
    "preprocess.zca_epsilon": _positive(0.01),
    "model.name": _text("small_cnn"),
    "loss.name": _choice("cross_entropy", "squared_error"),
    "loss.label_smoothing": _fraction(0.0),
    "optimizer.name": _choice(*LEARNING_RATES),
    "optimizer.learning_rate": _positive(None),
    "optimizer.momentum": _fraction(None),
    "optimizer.rate_in_momentum": _switch(),
    "optimizer.square_decay": _fraction(None),
    "optimizer.epsilon": _number(None),
    "optimizer.initial_square": _number(None),
    "optimizer.l2": _number(0.0),
    "optimizer.weight_decay": _number(None),
    "optimizer.decayed": _choice("kernels", "kernels_and_scales", "all"),
    "optimizer.clip_norm": _number(0.0),
    "optimizer.muon_momentum": _fraction(0.9),
    "optimizer.muon_bias_factor": _number(1.0),
    "optimizer.muon_head_factor": _number(1.0),
    "optimizer.muon_renormalize": _switch(),
    "schedule.name": _choice(*SCHEDULES),
    "schedule.warmup": _fraction(0.0),
    "schedule.floor": _fraction(0.0),
    "schedule.hold": _fraction(0.0),
    "schedule.milestones": _shares(),
    "schedule.factor": _share(0.1),
    "schedule.patience": _count(5, least=1),
    "train.epochs": _positive(30.0),
    "train.max_steps": _count(0),
    "train.batch_size": _count(128, least=1),
    "train.accumulate": _count(1, least=1),
    "train.resize": _shares(),
    "train.ema": _fraction(0.0),
    "train.select": _choice("accuracy", "loss"),
    "train.patience": _count(0),
    "train.patience_growth": _number(1.0),
    "train.feed": _choice("auto", "resident", "streaming"),
    "predict.views": _choice(*VIEWS),
    "predict.confident": _share(1.0),
    "predict.combine": _choice(*COMBINATIONS),
    "predict.calibrate": _switch(True),
    "log.checkpoint_minutes": _positive(5.0),
    "log.tensorboard": _switch(True),
    "log.report": _switch(True),
}


def check(key: str, value: Any) -> None:
    """Refuse a value that a setting may not take."""
    setting = SETTINGS[key]
    kinds = (int, float) if setting.kind is float else (setting.kind,)
    try:
        sound = isinstance(value, kinds) and setting.allowed(value)
        sound &= isinstance(value, bool) == (setting.kind is bool)  # to Python, True is an int
    except TypeError:  # such as text inside a list of numbers
        sound = False
    if not sound and not (value is None and setting.default is None):
        remedy = suggest(str(value), setting.choices) if setting.choices else setting.remedy
        raise UserError(f"{key} cannot be {value!r}. {remedy}")
