"""A zip or tar of any layout. It is unpacked into the cache for as long as decoding takes."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from cifar_jax import files
from cifar_jax.data import archives
from cifar_jax.data.cache import Source, Writer, locked
from cifar_jax.data.listing import is_hidden, is_image
from cifar_jax.data.sources import cifar, names, tables
from cifar_jax.data.sources.tables import Columns
from cifar_jax.errors import UserError


def archive_around(path: Path) -> Path | None:
    """The archive that `path` is or leads into, as `plants.zip/color` does."""
    return next((p for p in (path, *path.parents) if archives.is_archive(p) and p.is_file()), None)


def source(
    archive: Path, path: Path, columns: Columns, recognise: Callable[[Path, Columns], Source]
) -> Source:
    """`recognise` finds the layout of the unpacked files."""

    def read(writer: Writer) -> Sequence[str]:
        if path == archive and columns == Columns() and _holds_cifar(archive):
            return cifar.read_archive(archive, writer)
        digest = hashlib.sha256(bytes(archive)).hexdigest()[:16]
        home = files.cache_dir() / "unpacked" / digest
        folder = home / archive.name
        with locked(home.with_suffix(".lock")):
            try:
                shutil.rmtree(home, ignore_errors=True)  # What a killed process left.
                _unpack_parts(folder, _unpack(archive, folder))
                return recognise(folder / path.relative_to(archive), columns).read(writer)
            except UserError as error:
                raise UserError(str(error).replace(str(folder), str(archive))) from error
            finally:
                shutil.rmtree(home, ignore_errors=True)

    return Source(str(path), [archive], read)


def _holds_cifar(archive: Path) -> bool:
    """Batches can be read in place. The first file of data tells whether that is what it holds."""
    for name, _ in archives.members(archive):
        if cifar.is_batch(PurePosixPath(name).name):
            return True
        if is_image(name) or name.lower().endswith((".npy", ".npz", ".parquet")):
            break
    return False


def _unpack_parts(folder: Path, written: int) -> None:
    """A competition's download may hold `train.zip` and `train.csv.zip`."""
    for part in sorted(filter(Path.is_file, [*folder.glob("*.zip"), *folder.glob("*/*.zip")])):
        is_table = tables.may_label(part.stem)
        is_images = names.split_in(part.stem) or names.is_storage(part.stem)
        if (
            (is_table or is_images)
            and not is_hidden(part.name)
            and not part.with_suffix("").exists()
        ):
            written += _unpack(part, part.parent if is_table else part.with_suffix(""))
            archives.check_size(folder, written)


def _unpack(archive: Path, folder: Path) -> int:
    """Returns how many bytes it wrote."""
    written = 0
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, member in archives.members(archive):
            # Dropping `..` and a leading slash keeps every file inside the folder.
            parts = [part for part in name.replace("\\", "/").split("/") if part.strip(".")]
            target = folder.joinpath(*parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as copy:
                while block := archives.read_block(archive, member):
                    written += copy.write(block)
    except OSError as error:
        raise UserError(
            f"Cannot unpack {archive} in {files.cache_dir()}: {error.strerror}. Set "
            "CIFAR_JAX_CACHE to a disk with room for it, or unpack it and give its folder."
        ) from error
    return written
