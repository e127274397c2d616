"""How settings bear on each other: which ones conflict, and which would have no effect."""

from collections.abc import Iterable

from ml_collections import ConfigDict

from cifar_jax.config.settings import (
    MAX_INT,
    MAX_MEMBERS,
    OPTIMIZERS,
    SCHEDULES,
    SETTINGS,
    OptimizerChoice,
)
from cifar_jax.errors import UserError

_OWN_OPTIMIZER = OptimizerChoice(rate=0.0)
# What only steps of gradient descent read. A fitted head sees the crop, and takes no steps.
_OF_STEPS = [
    *(key for key in SETTINGS if key.startswith(("augment.", "optimizer.", "schedule."))),
    *(f"train.{name}" for name in ("batch_size", "accumulate", "resize", "ema", "patience")),
    *("train.freeze_statistics", "data.extra", "data.extra_slots", "data.noise_slots"),
]
_OF_STEPS.remove("augment.crop")


def check_together(config: ConfigDict) -> None:
    """Refuse settings that contradict each other."""
    data, augment, train = config.data, config.augment, config.train
    conflicts = {
        "data.folds cannot be 1. Use 2 or more, or 0 for no folds.": data.folds == 1,
        f"data.fold={data.fold} is not among data.folds={data.folds} folds, which count from 0. "
        "Lower data.fold or raise data.folds.": data.fold is not None and data.fold >= data.folds,
        f"augment.crop={augment.crop} exceeds data.image_size={data.image_size}. "
        "Lower it, or set it to 0 for the whole image.": augment.crop > data.image_size,
        "augment.pad and augment.cutout must be smaller than the model's input, whose side is "
        "augment.crop or else data.image_size. Lower them.": (
            max(augment.pad, augment.cutout) >= (augment.crop or data.image_size)
        ),
        "data.extra and data.extra_slots go together. Set both or neither.": (
            bool(data.extra) != bool(data.extra_slots)
        ),
        "data.extra_slots and data.noise_slots leave no room for training images. "
        "Lower them or raise train.batch_size.": (
            data.extra_slots + data.noise_slots >= train.batch_size
        ),
        "train.resize changes the input size, which preprocess.zca and preprocess.scale=feature "
        "fix. Turn one of them off.": (
            train.resize and (config.preprocess.zca or config.preprocess.scale == "feature")
        ),
        "schedule.name=exponential decays to schedule.floor. Set that above 0.": (
            config.schedule.name == "exponential" and not config.schedule.floor
        ),
        "schedule.warmup and schedule.hold fill the whole run. Lower them.": (
            config.schedule.warmup + config.schedule.hold >= 1
        ),
        "schedule.name=step lowers the rate at schedule.milestones. Give some, such as 0.5,0.75.": (
            config.schedule.name == "step" and not config.schedule.milestones
        ),
        "train.epochs=0 would train nothing. Raise it, or set train.fit_head=true.": (
            not train.epochs and not train.fit_head
        ),
        f"The last of seeds={config.seeds} from seed={config.seed} would pass {MAX_INT:,}. "
        "Lower seed.": config.seed + config.seeds - 1 > MAX_INT,
        f"seeds times data.folds is over the limit of {MAX_MEMBERS:,} runs. Lower them.": (
            config.seeds * data.folds > MAX_MEMBERS
        ),
    }
    for message, conflict in conflicts.items():
        if conflict:
            raise UserError(message)


def unused(config: ConfigDict) -> dict[str, str]:
    """The keys that the other settings leave without effect, each with the reason and remedy."""
    data, augment, train, schedule = config.data, config.augment, config.train, config.schedule
    name = config.optimizer.name
    optimizer = OPTIMIZERS.get(name, _OWN_OPTIMIZER)
    decay = config.optimizer.weight_decay
    taken = {*SCHEDULES[schedule.name], *["floor"] * bool(schedule.hold)}
    moves = augment.random_crop or augment.pad or augment.flip != "none"
    occasional = ("flip_vertical", "rotate", "zoom", "hue", "saturation", "brightness", "contrast")
    reasons = {
        f"the optimizer {name} has no such option. Remove it, or change optimizer.name.": [
            f"optimizer.{option}"
            for other in OPTIMIZERS.values()
            for option in other.options
            if option not in optimizer.options
        ],
        f"the schedule {schedule.name} has no such option. Remove it, or change schedule.name.": [
            f"schedule.{option}"
            for options in SCHEDULES.values()
            for option in options
            if option not in taken
        ],
        "nothing decays. Set optimizer.l2 or optimizer.weight_decay.": _unless(
            config.optimizer.l2 or (optimizer.weight_decay if decay is None else decay),
            "optimizer.decayed",
        ),
        "the crop is the whole image. Set augment.crop below data.image_size.": _unless(
            0 < augment.crop < data.image_size, "augment.random_crop"
        ),
        "nothing is padded. Set augment.pad.": _unless(
            augment.pad or augment.views == "shifts", "augment.pad_mode"
        ),
        "no crop or flip is drawn. Set augment.flip or augment.pad.": _unless(
            moves, "augment.per_batch"
        ),
        f"it applies to augment.{', '.join(occasional)} only. Turn one of them on.": _unless(
            _any_on(config, (f"augment.{key}" for key in occasional)), "augment.probability"
        ),
        "ZCA is off. Set preprocess.zca=true.": _unless(
            config.preprocess.zca, "preprocess.zca_epsilon"
        ),
        "the folds decide what is held out. Remove it, or set data.folds=0.": _unless(
            not data.folds, "data.validation"
        ),
        "nothing is held out. Set data.validation above 0.": _unless(
            data.validation or data.folds, "train.select", "train.patience", "schedule.patience"
        ),
        "the run never stops early. Set train.patience.": _unless(
            train.patience, "train.patience_growth"
        ),
        "BatchNorm's statistics are measured afresh before they are used. Remove it.": _unless(
            config.model.name != "sprint" or "momentum" not in config.model, "model.momentum"
        ),
        "train.epochs is 0, so only the head is fitted. Use a recipe that takes steps, such as "
        "photos:finetune or photos:scratch, or raise train.epochs.": _unless(
            train.epochs, *_OF_STEPS
        ),
    }
    return {key: reason for reason, keys in reasons.items() for key in keys}


def _unless(condition: object, *keys: str) -> list[str]:
    return [] if condition else list(keys)


def _any_on(config: ConfigDict, keys: Iterable[str]) -> bool:
    return any(config[key] != SETTINGS[key].default for key in keys)
