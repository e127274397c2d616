"""Read the files of a tar or zip archive, and notice damage to it."""

import contextlib
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from cifar_jax.errors import UserError

SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
MAX_UNPACKED_BYTES = 64 * 2**30
_BLOCK = 2**20


@contextlib.contextmanager
def reading(name: str | Path) -> Iterator[None]:
    """Blame `name` for whatever a parser raises. Write nothing inside: a full disk is not it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # On damaged input, parsers raise errors of nearly every type.
        reason = getattr(error, "strerror", None) or str(error) or "it is cut short or damaged"
        raise UserError(
            f"Cannot read {name}: {reason.splitlines()[0][:200].rstrip('.:')}. "
            "Replace it with a whole, undamaged copy."
        ) from error


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES)


def members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """Each file's name and contents, in stored order."""
    with reading(path):
        yield from _zip_members(path) if path.suffix.lower() == ".zip" else _tar_members(path)


def read_block(path: Path, member: IO[bytes]) -> bytes:
    with reading(path):
        return member.read(_BLOCK)


def open_zip(path: Path) -> zipfile.ZipFile:
    with reading(path):
        archive = zipfile.ZipFile(path)
        # The table of contents has no checksum, and damage to it can rename or swallow a file.
        for member in archive.infolist():
            archive.open(member).close()
            if b"PK\1\2" in member.comment + member.extra:
                raise ValueError("its table of contents is damaged")
    check_size(path, sum(member.file_size for member in archive.infolist()))
    return archive


def _zip_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with open_zip(path) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                if not member.is_dir():
                    yield _zip_name(member), file


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without saying so, so Python reads them as code page 437."""
    with contextlib.suppress(UnicodeError):
        return member.filename.encode("cp437").decode()
    return member.filename


def _tar_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(path) as archive:
        unpacked = 0
        for member in archive:
            unpacked += member.size
            check_size(path, unpacked)
            if member.isfile() and (file := archive.extractfile(member)):
                yield member.name, file
        # tarfile takes a cut or damaged header for the end. The true end is a run of zeros,
        # and reading past it makes gzip verify its checksum.
        end = archive.fileobj.read(16 * _BLOCK)
        if len(end) < tarfile.BLOCKSIZE or end.strip(b"\0"):
            raise ValueError("it is cut short or damaged")


def check_size(path: Path, unpacked: int) -> None:
    if unpacked > MAX_UNPACKED_BYTES:
        raise UserError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES // 2**30} GiB. "
            "Give so large a set as a folder."
        )
