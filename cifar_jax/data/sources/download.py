"""`cifar10` and `cifar100`. TFDS knows their address and checksum, and downloads them."""

import contextlib
import dataclasses
import functools
import logging
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from cifar_jax import files
from cifar_jax.data.cache import Source, Writer, locked
from cifar_jax.data.sources import cifar
from cifar_jax.data.sources.tfds import import_tfds
from cifar_jax.data.workers import Worker
from cifar_jax.errors import UserError

logger = logging.getLogger(__name__)

_RETRIES = 3
_SILENCE_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Published:
    url: str
    size: int
    sha256: str


def source(name: str) -> Source:
    return Source(name, (), functools.partial(_read, name))


def published(name: str) -> Published:
    url = import_tfds().builder(name)._cifar_info.url
    from tensorflow_datasets.core.download import checksums

    info = checksums.get_all_url_infos()[url]
    return Published(url, int(info.size), info.checksum)


def _read(name: str, writer: Writer) -> Sequence[str]:
    archive = files.cache_dir() / "downloads" / f"{name}.tar.gz"
    with locked(archive.with_name(f"{name}.lock")):
        if not archive.exists():
            wanted = published(name)
            logger.info("Downloading %s (%.0f MB), once.", wanted.url, wanted.size / 1e6)
            # In a process of its own, since Ctrl-C cannot stop TFDS's download threads.
            with (
                tempfile.TemporaryDirectory(dir=archive.parent) as scratch,
                contextlib.closing(Worker()) as worker,
            ):
                worker.call(_fetch, wanted, scratch, _SILENCE_SECONDS).replace(archive)
    return cifar.read_archive(archive, writer)


def _fetch(wanted: Published, folder: str, silence_seconds: float) -> Path:
    tfds = import_tfds()
    from tensorflow_datasets.core.download import checksums, download_manager, downloader

    # Left alone, TFDS retries for minutes and waits for a silent server for ever.
    downloader.MAX_RETRIES = _RETRIES
    downloader._open_url = functools.partial(downloader._open_url, timeout=silence_seconds)
    tfds.display_progress_bar(sys.stderr.isatty())
    logging.disable(logging.WARNING)  # The error below says it all, in a line.
    info = checksums.UrlInfo(size=wanted.size, checksum=wanted.sha256, filename=None)
    try:
        manager = download_manager.DownloadManager(
            download_dir=folder, url_infos={wanted.url: info}
        )
        return Path(manager.download(wanted.url))
    except Exception as error:
        if isinstance(error, download_manager.NonMatchingChecksumError):
            reason = "what arrived has the wrong checksum"
        else:
            reason = " ".join(str(error).split())[:200]
        raise UserError(
            f"Cannot download {wanted.url}: {reason}.\nTry again later, or point at a local copy "
            "(an archive or a folder, pickles or binaries) with --config.data.source=PATH."
        ) from error
