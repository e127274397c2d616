"""Read the plain values and arrays in a pickle, without running anything that it names."""

import pickle
from typing import IO, Any, ClassVar

import numpy as np


def read_pickle(file: IO[bytes]) -> dict[str, Any]:
    """The pickled dict, with text for keys. Python 2's strings stay bytes."""
    contents = _Unpickler(file, encoding="bytes").load()
    if not isinstance(contents, dict) or file.read(1):
        raise ValueError("it does not hold exactly one dict")
    return {
        as_text(key): value.array if isinstance(value, _Array) else value
        for key, value in contents.items()
    }


def as_text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


# NumPy's own constructors trust their arguments, so a pickle gets these stand-ins.
class _Dtype:
    def __init__(self, code: str | bytes, *_flags: Any):
        self.dtype = np.dtype(as_text(code))

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(as_text(state[1]))  # type: ignore[arg-type]


class _Array:
    def __init__(self, *_placeholders: Any):
        self.array = np.empty(0)

    def __setstate__(self, state: tuple) -> None:
        _version, shape, dtype, fortran, data = state
        if dtype.dtype.hasobject:  # Its items, such as file names, come as a list.
            self.array = np.array(data)
        else:
            self.array = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _Dtype, shape: tuple, order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


_STAND_INS = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: np.frombuffer(data, dtype.dtype).item(),
    "numpy.core.numeric._frombuffer": _from_buffer,
    # How Python 3 spells bytes in the protocols that Python 2 can read.
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),
    "__builtin__.bytes": lambda: b"",
}


# The C unpickler allocates whatever a damaged index or length asks for; the Python one does not.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module}.{name}".replace("numpy._core", "numpy.core")
        if full_name not in _STAND_INS:
            raise ValueError(f"it asks to run {full_name!r}, and only plain data is read")
        return _STAND_INS[full_name]

    dispatch: ClassVar = dict(pickle._Unpickler.dispatch)
    # Its one exception: a bytearray is filled with zeros before it is read.
    dispatch[pickle.BYTEARRAY8[0]] = dispatch[pickle.BINBYTES8[0]]
