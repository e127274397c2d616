"""`tfds:NAME`: any image-classification set of TensorFlow Datasets."""

import collections
import contextlib
import functools
import importlib.util
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from cifar_jax.data.archives import reading
from cifar_jax.data.cache import Example, Source, Writer
from cifar_jax.data.images import Encoded
from cifar_jax.data.listing import SPLIT_NAMES
from cifar_jax.errors import UserError, suggest

logger = logging.getLogger(__name__)

PREFIX = "tfds:"


def import_tfds() -> Any:
    """TFDS, set to leave Google's storage alone: it is slow to fail offline, and we need none."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    return tfds


def source(name: str) -> Source:
    builder = _builder(name)
    keys = _keys(name, builder.info)
    if not builder.is_prepared():
        _prepare(name, builder)
    folder = Path(builder.data_dir)
    return Source(str(folder), sorted(folder.iterdir()), functools.partial(_read, builder, keys))


def _builder(name: str) -> Any:
    # The community's sets are code that is fetched from the web and run.
    if ":" in name.partition("/")[0].rstrip("0123456789.*").removesuffix(":"):
        raise UserError(f"{PREFIX}{name} is a community set. Use a name from TFDS's own catalogue.")
    tfds = import_tfds()
    from tensorflow_datasets.core.registered import DatasetNotFoundError

    try:
        return tfds.builder(name, try_gcs=False)
    except DatasetNotFoundError as error:
        known = tfds.list_builders(with_community_datasets=False)
        hint = suggest(name, known)
        hint = hint if len(hint) < 100 else "Check the name, and TFDS_DATA_DIR."
        raise UserError(f"TFDS has no set named {name!r}. {hint}") from error
    except Exception as error:
        if isinstance(error, ImportError):
            _import_tensorflow(f"Opening {PREFIX}{name}")
        raise UserError(f"Cannot open {PREFIX}{name}: {_in_a_line(error)}") from error


def _keys(name: str, info: Any) -> tuple[str, str]:
    """The names of the features that hold the image and its class."""
    kinds = import_tfds().features
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    preferred = [key for key in info.supervised_keys or () if isinstance(key, str)]
    keys = []
    for kind, usual in ((kinds.Image, "image"), (kinds.ClassLabel, "label")):
        found = [key for key, feature in features.items() if isinstance(feature, kind)]
        found = [key for key in (*preferred, usual) if key in found][:1] or found
        if len(found) != 1 or not np.issubdtype(features[found[0]].np_dtype, np.integer):
            raise UserError(
                f"{PREFIX}{name} has no single {usual} among its features "
                f"({', '.join(features)}). Choose an image-classification set."
            )
        keys.append(found[0])
    return keys[0], keys[1]


def _prepare(name: str, builder: Any) -> None:
    _import_tensorflow(f"Preparing {PREFIX}{name}")
    tfds = import_tfds()
    tfds.display_progress_bar(sys.stderr.isatty())
    logger.info("Downloading and preparing %s%s, once, in %s.", PREFIX, name, builder.data_dir)
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    try:
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
            builder.download_and_prepare(download_config=config)
    except Exception as error:
        raise UserError(f"Cannot prepare {PREFIX}{name}: {_in_a_line(error)}") from error


def _import_tensorflow(purpose: str) -> Any:
    try:
        import tensorflow as tf
    except ImportError as error:
        raise UserError(
            f"{purpose} needs TensorFlow: pip install 'cifar-jax[tensorflow]'. "
            "(The sources cifar10 and cifar100 do not.)"
        ) from error
    with contextlib.suppress(RuntimeError):  # Too late only if the caller has used it already.
        tf.config.set_visible_devices([], "GPU")  # It would take the memory that JAX needs.
    return tf


def _require_array_record(builder: Any) -> None:
    formats = {kind.value for kind in builder.info.available_file_formats()}
    if "array_record" in formats and importlib.util.find_spec("array_record") is None:
        raise UserError(
            f"{builder.data_dir} is stored as ArrayRecord, and TFDS installs its reader only on "
            "Linux. There, run: pip install array-record. Elsewhere, delete that folder, install "
            "'cifar-jax[tensorflow]', and the set is prepared again as TFRecords."
        )


def _in_a_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def _read(builder: Any, keys: tuple[str, str], writer: Writer) -> list[str]:
    done = set()
    for theirs in builder.info.splits:
        ours = SPLIT_NAMES.get(theirs.lower())
        if ours is None or ours in done:
            logger.info("Not using the split %r of %s.", theirs, builder.name)
            continue
        done.add(ours)
        logger.info("Decoding the %s split of %s, once.", theirs, builder.name)
        writer.add_files(_labelled_images(builder, theirs, ours, keys))
    names = builder.info.features[keys[1]].names
    uses = collections.Counter(names)
    return [name if uses[name] == 1 else f"{name} ({label})" for label, name in enumerate(names)]


def _labelled_images(
    builder: Any, split: str, our_split: str, keys: tuple[str, str]
) -> Iterator[Example]:
    """Each image still encoded, for our own decoder."""
    image_key, label_key = keys
    name = f"the {split} split in {builder.data_dir}"
    count = 0
    with reading(name):
        for count, example in enumerate(_examples(builder, split), 1):
            features = example.features.feature
            if (label := features[label_key].int64_list.value[0]) >= 0:  # -1 is unlabelled.
                image = Encoded(f"image {count} of {name}", features[image_key].bytes_list.value[0])
                yield Example(our_split, image, label, str(count - 1))
        if count != builder.info.splits[split].num_examples:
            raise ValueError(f"it ends after {count} images")


def _examples(builder: Any, split: str) -> Iterator[Any]:
    """The split's `tf.train.Example` messages."""
    tfds = import_tfds()
    from tensorflow_datasets.proto import tf_example_pb2

    if builder.info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        _require_array_record(builder)
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        source = builder.as_data_source(split, deserialize_method=raw)
        records = (
            record
            for start in range(0, len(source), 256)
            for record in source.__getitems__(range(start, min(start + 256, len(source))))
        )
    else:
        tf = _import_tensorflow(f"Reading {builder.name}, which is stored as TFRecords,")
        paths = [str(path) for path in builder.info.splits[split].filepaths]
        records = tf.data.TFRecordDataset(paths).as_numpy_iterator()
    return map(tf_example_pb2.Example.FromString, records)
