"""Every setting: its default and the values it may take. docs/config.md says what each means."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cifar_jax.errors import UserError, suggest
from cifar_jax.plugins import is_reference


class OptimizerChoice(NamedTuple):
    """What is known of an optimizer without importing JAX. optim.py has its builder."""

    rate: float  # at which it trains all our nets, with BatchNorm or without
    options: tuple[str, ...] = ()  # the `optimizer.*` keys that its builder takes
    weight_decay: float = 0.0  # unless that key is set


_MOMENTUM = ("momentum", "rate_in_momentum")
_ADAM = ("momentum", "square_decay", "epsilon")
_MUON = (
    "muon_momentum",
    "muon_bias_factor",
    "muon_head_factor",
    "muon_renormalize",
    "muon_excluded",
)
OPTIMIZERS = {
    "nesterov": OptimizerChoice(0.02, _MOMENTUM),
    "momentum": OptimizerChoice(0.02, _MOMENTUM),
    "sgd": OptimizerChoice(0.05),
    "adagrad": OptimizerChoice(0.02, ("epsilon", "initial_square")),
    "rmsprop": OptimizerChoice(3e-4, (*_MOMENTUM, "square_decay", "epsilon", "initial_square")),
    "adam": OptimizerChoice(3e-4, _ADAM),
    "adamw": OptimizerChoice(3e-4, _ADAM, weight_decay=0.01),
    "muon": OptimizerChoice(0.01, ("momentum", *_MUON)),
}
# Each schedule, with the `schedule.*` keys that its decay takes. training/schedules.py has those.
SCHEDULES = {
    "constant": (),
    "linear": ("floor",),
    "cosine": ("floor",),
    "exponential": ("floor",),
    "step": ("milestones", "factor"),
    "inverse_time": ("factor",),
    "plateau": ("patience",),
}
VIEWS = ("plain", "mirror", "shifts", "crops18", "crops36")
PRECISIONS = ("auto", "float32", "bfloat16", "float16")
COMBINATIONS = ("mean", "median")
DOWNLOADS = ("cifar10", "cifar100")
NAMED_SOURCES = (*DOWNLOADS, "digits")
MAX_IMAGE_SIZE = 1024
MAX_MEMBERS = 1000  # folds times seeds
MAX_EPOCHS = 1_000_000
MAX_INT = 2**31 - 1  # seeds and step counts are int32 on the devices


class Setting(NamedTuple):
    default: Any
    kind: Any  # a type, or a tuple of them
    allowed: Callable[[Any], bool] = lambda value: True
    remedy: str = ""
    choices: tuple[str, ...] = ()


def _text(default: str = "") -> Setting:
    return Setting(default, str)


def _switch(default: bool = False) -> Setting:
    return Setting(default, bool, remedy="Use true or false.")


def _choice(*choices: str) -> Setting:
    return Setting(choices[0], str, choices.__contains__, choices=choices)


def _choice_or_own(*choices: str) -> Setting:
    remedy = "Or name your own, as package.module:function."
    return Setting(choices[0], str, lambda x: x in choices or is_reference(x), remedy, choices)


def _count(default: int | None, least: int = 0, most: int = MAX_INT) -> Setting:
    span = f"from {least} to {most}" if most < MAX_INT else f"of {least} or more, below 2^31"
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
    return _each(lambda x: 0 < x <= 1, "List fractions above 0 and at most 1, such as 0.5,0.75.")


def _factors() -> Setting:
    remedy = "Give the least and the greatest factor, such as 0.7,1.3."
    return Setting((1.0, 1.0), tuple, lambda x: len(x) == 2 and 0 <= x[0] <= x[1], remedy)


def _each(allowed: Callable[[Any], bool], remedy: str) -> Setting:
    return Setting((), tuple, lambda items: all(map(allowed, items)), remedy)


def _patterns(example: str) -> Setting:
    return _each(lambda x: isinstance(x, str), f"List patterns, such as {example}.")


def _is_group(item: Any) -> bool:
    return len(item) == 2 and isinstance(item[0], str) and 0 <= item[1] < math.inf


def _are_class_weights(value: Any) -> bool:
    if isinstance(value, str):
        return value == "balanced"
    return all(0 <= weight < math.inf for weight in value) and (not value or any(value))


SETTINGS = {
    "recipe": _text("custom"),
    "seed": _count(0),
    "seeds": _count(1, least=1, most=MAX_MEMBERS),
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
    "data.folds": _count(0, most=MAX_MEMBERS),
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
    "augment.resized_crop": _share(1.0),
    "augment.hue": Setting(0.0, float, lambda x: 0 <= x <= 0.5, "Use 0 to 0.5 of a turn."),
    "augment.saturation": _factors(),
    "augment.brightness": _fraction(0.0),
    "augment.contrast": _factors(),
    "augment.probability": _share(1.0),
    "augment.trivial": _switch(),
    "augment.cutout": _count(0),
    "augment.mixup": _number(0.0),
    "augment.cutmix": _number(0.0),
    "augment.custom": Setting(
        "", str, lambda x: not x or is_reference(x), "Use package.module:function."
    ),
    "preprocess.yuv": _switch(),
    "preprocess.contrast": _switch(),
    "preprocess.scale": _choice("channel", "unit", "signed", "feature"),
    "preprocess.zca": _switch(),
    "preprocess.zca_epsilon": _positive(0.01),
    "model.name": _text("small_cnn"),
    "loss.name": _choice_or_own("cross_entropy", "squared_error"),
    "loss.label_smoothing": _fraction(0.0),
    "loss.class_weights": Setting(
        (), (tuple, str), _are_class_weights, "Use balanced, or a number for each class."
    ),
    "optimizer.name": _choice_or_own(*OPTIMIZERS),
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
    "optimizer.rate_factors": _each(
        _is_group, "List patterns and factors, such as head/*=10,*/bias=2."
    ),
    "optimizer.layer_decay": _share(1.0),
    "optimizer.frozen": _patterns("backbone or Conv_0/*,Conv_1/*"),
    "optimizer.muon_momentum": _fraction(0.9),
    "optimizer.muon_bias_factor": _number(1.0),
    "optimizer.muon_head_factor": _number(1.0),
    "optimizer.muon_renormalize": _switch(),
    "optimizer.muon_excluded": _patterns("Dense_*"),
    "schedule.name": _choice(*SCHEDULES),
    "schedule.warmup": _fraction(0.0),
    "schedule.floor": _fraction(0.0),
    "schedule.hold": _fraction(0.0),
    "schedule.milestones": _shares(),
    "schedule.factor": _share(0.1),
    "schedule.patience": _count(5, least=1),
    "train.fit_head": _switch(),
    "train.epochs": Setting(
        30.0, float, lambda x: 0 <= x <= MAX_EPOCHS, f"Use a number up to {MAX_EPOCHS:,}."
    ),
    "train.max_steps": _count(0),
    "train.batch_size": _count(128, least=1),
    "train.accumulate": _count(0),
    "train.freeze_statistics": _switch(),
    "train.resize": _shares(),
    "train.ema": _fraction(0.0),
    "train.select": _choice("accuracy", "loss"),
    "train.patience": _count(0),
    "train.patience_growth": Setting(
        1.0, float, lambda x: 0 <= x <= 1000, "Use a number from 0 to 1000."
    ),
    "train.feed": _choice("auto", "resident", "streaming"),
    "predict.views": _choice(*VIEWS),
    "predict.choose_views": _switch(True),
    "predict.confident": _share(1.0),
    "predict.combine": _choice(*COMBINATIONS),
    "predict.calibrate": _switch(True),
    "log.checkpoint_minutes": _positive(5.0),
    "log.tensorboard": _switch(True),
    "log.report": _switch(True),
    "log.callbacks": _each(is_reference, "List functions, as package.module:function."),
}


def check(key: str, value: Any) -> None:
    """Refuse a value that a setting may not take."""
    setting = SETTINGS[key]
    kinds = (int, float) if setting.kind is float else setting.kind
    try:
        sound = isinstance(value, kinds) and setting.allowed(value)
        sound &= isinstance(value, bool) == (setting.kind is bool)  # to Python, True is an int
    except TypeError:  # such as text inside a list of numbers
        sound = False
    if not sound and not (value is None and setting.default is None):
        nearest = suggest(str(value), setting.choices) if setting.choices else ""
        raise UserError(f"{key} cannot be {value!r}. {f'{nearest} {setting.remedy}'.strip()}")
