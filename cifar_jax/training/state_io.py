"""The training state as a checkpoint's two trees, and back."""

from typing import Any

import jax
import numpy as np

from cifar_jax.errors import UserError
from cifar_jax.runs import renames
from cifar_jax.runs.checkpoints import Checkpoint, Progress
from cifar_jax.training.setup import Plan
from cifar_jax.training.step import TrainState, first_state

_first_state = jax.jit(first_state, static_argnums=0)


def start(plan: Plan, variables: dict[str, Any]) -> TrainState:
    """The state before the first step, in arrays of its own, since steps reuse their memory."""
    return plan.devices.replicate(_first_state(plan.task, variables))


def pack(progress: Progress, variables: dict[str, Any], state: TrainState | None) -> Checkpoint:
    """Before the first step there is no `state` to keep: it follows from the weights."""
    # Numbered leaves, so the format does not depend on the names inside optax's states.
    leaves = jax.tree.leaves(_beyond_weights(state)) if state else [np.zeros((), np.int32)]
    return Checkpoint(progress, variables, {str(i): leaf for i, leaf in enumerate(leaves)})


def restore(plan: Plan, saved: Checkpoint) -> TrainState:
    if saved.progress.step == 0:
        return start(plan, saved.weights)
    whole = jax.eval_shape(lambda variables: first_state(plan.task, variables), plan.shapes)
    template, model = _beyond_weights(whole), plan.config.model
    is_format_1 = saved.progress.format_version == 1
    if is_format_1:  # its names put the leaves in another order
        template = renames.to_format_1(template, model)
    leaves = [saved.training[str(i)] for i in range(len(saved.training))]
    params = saved.weights["params"]
    if _shapes((template, whole.params)) != _shapes((leaves, params)):
        raise UserError(
            f"The checkpoint does not fit {model.name} and {plan.config.optimizer.name} as they "
            "are now defined. Restore their code, or start again with --overwrite."
        )
    state = jax.tree.unflatten(jax.tree.structure(template), leaves)
    state = renames.from_format_1(state, model) if is_format_1 else state
    return plan.devices.replicate(state._replace(**{_kept_as_weights(whole): params}))


def _kept_as_weights(state: TrainState) -> str:
    return "params" if state.ema is None else "ema"


def _beyond_weights(state: TrainState) -> TrainState:
    """The state without the parameters that the `weights` tree already holds."""
    return state._replace(**{_kept_as_weights(state): None})  # type: ignore[arg-type]


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [leaf.shape for leaf in jax.tree.leaves(tree)]
