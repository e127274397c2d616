"""`train`: from a config to a finished run. Everything is checked before anything is written."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import optax
from ml_collections import ConfigDict

from cifar_jax import parallel
from cifar_jax.config import resolve
from cifar_jax.errors import Interrupted, UserError
from cifar_jax.inference.run import Run
from cifar_jax.progress import show_logs
from cifar_jax.runs import claims
from cifar_jax.runs.folder import RunFolder
from cifar_jax.training import ending
from cifar_jax.training.display import announce
from cifar_jax.training.groups import Job
from cifar_jax.training.loop import train_run
from cifar_jax.training.losses import Loss
from cifar_jax.training.parts import Callback
from cifar_jax.training.preflight import Checked, check_all
from cifar_jax.transforms.augment import Custom

logger = logging.getLogger(__name__)


def train(
    config: ConfigDict,
    workdir: str | Path,
    *,
    overwrite: bool = False,
    data: Any = None,
    loss: Loss | None = None,
    optimizer: Callable[[Any], optax.GradientTransformation] | None = None,
    augment: Custom | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train in `workdir`, or resume there, and return the run with its best weights.

    Args:
        config: The settings, as from `get_config`.
        workdir: The run's folder.
        overwrite: Delete the run that the folder holds, once the new one has been checked.
        data: `(images, labels)`, or a dict of such pairs under "train", "val" and "test", in place
            of `data.source`.
        loss: From logits and soft targets, both [N, C], to a value for each example.
        optimizer: From the learning rate to an optax transformation.
        augment: From a key and floats [N, H, W, 3] in [0, 1] to the same, after the built-in steps.
        callbacks: Each is called with every epoch's record.
    """
    show_logs(quiet=parallel.is_later_host())
    own = {"loss": loss, "optimizer": optimizer, "augment": augment}
    with _memory_advice(config):
        checked = check_all(config, RunFolder(workdir), overwrite, data, own, callbacks)
        parallel.sum_over_hosts(0)  # every host has read the folder as it was
        try:
            return _run(checked.job, checked, overwrite)
        except Interrupted as stop:
            if overwrite:  # the same call again would delete what was just saved
                raise Interrupted(stop.signal_number, "To resume, leave out --overwrite.") from None
            raise


def _run(job: Job, checked: Checked, overwrite: bool) -> Run:
    with contextlib.ExitStack() as claimed:

        def claim() -> None:
            claimed.enter_context(claims.locked(job.folder))
            facts = checked.facts(job)
            claims.check(job.folder, job.config, facts, overwrite=overwrite)  # now under the lock
            for each in list(job.walk())[::-1] if overwrite else ():
                claims.clear(each.folder)
            claims.write_record(job.folder, job.config, facts)
            if not job.members:
                checked.plans[job].data.pictures.save(job.folder)

        parallel.on_first_host(claim)
        if job.members:
            for member in job.members:
                _run(member, checked, overwrite=False)
            return ending.end_group(job, checked.arrays)
        plan = checked.plans[job]
        announce(plan, job.folder)
        progress = train_run(plan, job.folder, checked.callbacks)
        return ending.end_run(job, plan, progress, checked.arrays)


@contextlib.contextmanager
def _memory_advice(config: ConfigDict) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError) as error:
        exhausted = "RESOURCE_EXHAUSTED" in str(error) or "out of memory" in str(error).lower()
        if not exhausted and not isinstance(error, MemoryError):
            raise
        train = resolve(config).train
        raise UserError(
            f"Out of memory. Lower train.batch_size (now {train.batch_size}), or keep it and set "
            f"train.accumulate={2 * max(train.accumulate, 1)} or more; train.feed=streaming keeps "
            "the data off the device. A lower data.image_size helps too."
        ) from error
