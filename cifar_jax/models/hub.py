"""The files of a timm repository, from a folder or from Hugging Face."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors
from huggingface_hub import errors

from cifar_jax.errors import UserError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
EXAMPLE = "timm/resnet18.a1_in1k"


def read_config(name: str) -> dict[str, Any]:
    """The repository's description of its network and of the input that it was trained on."""
    path = _find(name, CONFIG)
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise _damaged(path, error) from error
    if not (isinstance(config, dict) and {"architecture", "pretrained_cfg"} <= config.keys()):
        raise UserError(
            f"{name} is not in timm's format: its {CONFIG} lacks architecture or pretrained_cfg. "
            f"Use timm's copy of the model, with an id such as {EXAMPLE}."
        )
    return config


def read_weights(name: str) -> dict[str, np.ndarray]:
    """The repository's arrays in float32, under PyTorch's names and in its layouts."""
    path = _find(name, WEIGHTS)
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return {key: np.asarray(file.get_tensor(key), np.float32) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: Exception) -> UserError:
    return UserError(f"{path} is damaged: {error}. Delete it and download it again.")


def _find(name: str, filename: str) -> Path:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return Path(_download(name, filename))
    if not (folder / filename).is_file():
        raise UserError(
            f"The folder {name} has no {filename}. "
            f"It must hold the {CONFIG} and {WEIGHTS} of a repository such as {EXAMPLE}."
        )
    return folder / filename


def _download(name: str, filename: str) -> str:
    try:
        # Left to itself, the client asks for a newer version first, and waits when offline.
        cached = huggingface_hub.try_to_load_from_cache(name, filename)
        return (
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, filename)
        )
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        raise UserError(
            f"{name} is neither a folder nor a model that Hugging Face lets you read. Check its "
            f"spelling: ids look like {EXAMPLE}. For a private or gated one, run `hf auth login`."
        ) from error
    except errors.LocalEntryNotFoundError as error:
        raise UserError(
            f"{name} is not on this machine, and Hugging Face did not supply it "
            f"({str(error.__cause__ or error).splitlines()[0]}). Check the id and the network, or "
            f"put its {CONFIG} and {WEIGHTS} in a folder and give that as model.name."
        ) from error
    except errors.EntryNotFoundError as error:
        raise UserError(
            f"Hugging Face has no {filename} for {name}. "
            f"Check its spelling, and use one of timm's ids, such as {EXAMPLE}."
        ) from error
    except (OSError, errors.HTTPError) as error:
        raise UserError(f"Downloading {name} failed: {error}. Run the command again.") from error
