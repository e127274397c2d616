"""The training state as a checkpoint's two trees, and back."""

from typing import Any

import jax

from cifar_jax.config import input_size
from cifar_jax.errors import UserError
from cifar_jax.runs.checkpoints import Checkpoint, Progress
from cifar_jax.training.setup import Plan, variable_shapes
from cifar_jax.training.step import TrainState, first_state


def pack(progress: Progress, variables: dict[str, Any], state: TrainState) -> Checkpoint:
    # Numbered leaves, so the format does not depend on the names inside optax's states.
    leaves = jax.tree.leaves(_beyond_weights(state))
    return Checkpoint(progress, variables, {str(i): leaf for i, leaf in enumerate(leaves)})


def restore(plan: Plan, saved: Checkpoint) -> TrainState:
    shapes = variable_shapes(plan.method.model, input_size(plan.config))
    template = jax.eval_shape(lambda variables: first_state(plan.method, variables), shapes)
    leaves = [saved.training[str(i)] for i in range(len(saved.training))]
    params = saved.weights["params"]
    expected = jax.tree.leaves((_beyond_weights(template), template.params))
    if [leaf.shape for leaf in expected] != [x.shape for x in jax.tree.leaves((leaves, params))]:
        raise UserError(
            f"The checkpoint does not fit {plan.config.model.name} as it is now defined. "
            "Restore the model's code, or start again with --overwrite."
        )
    state = jax.tree.unflatten(jax.tree.structure(_beyond_weights(template)), leaves)
    return state._replace(**{_delivered(template): params})


def _delivered(state: TrainState) -> str:
    return "params" if state.average is None else "average"


def _beyond_weights(state: TrainState) -> TrainState:
    """The state without the parameters that the `weights` tree already holds."""
    return state._replace(**{_delivered(state): None})  # type: ignore[arg-type]
