"""What generated code computes with: numbers and vectors, addresses, and variables."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

ELEMENTS = {"float32": "float", "bfloat16": "i16", "uint8": "i8"}


def _operator(integer: str, real: str = "", *, swap: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        name = real if "float" in self.type else integer
        a, b = self, self.code.like(self, other)
        a, b = (b, a) if swap else (a, b)
        result = self.code.retype(self.type, "i1") if "cmp" in name else self.type
        return self.code.emit(result, f"{name} {a}, {b.name}")

    return apply


@dataclasses.dataclass(eq=False)
class Value:
    """A number or vector that exists when the code runs. `//` and `%` are for naturals only."""

    code: Any  # the `Code` that it belongs to
    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _operator("add", "fadd contract")
    __mul__ = __rmul__ = _operator("mul", "fmul contract")
    __sub__ = _operator("sub", "fsub contract")
    __rsub__ = _operator("sub", "fsub contract", swap=True)
    __truediv__ = _operator("", "fdiv")
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __lshift__ = _operator("shl")
    __and__ = __rand__ = _operator("and")
    __or__ = _operator("or")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")

    def cast(self, operation: str, to: str) -> "Value":
        return self if to == self.type else self.code.emit(to, f"{operation} {self} to {to}")


Index = Any  # A Python int where it is known in advance, and otherwise a Value.


@dataclasses.dataclass
class Pointer:
    """An address of elements of `dtype`. Vectors are loaded from and stored to it as float32."""

    address: Value
    dtype: np.dtype

    def __add__(self, offset: Index) -> "Pointer":
        code, element = self.address.code, ELEMENTS[self.dtype.name]
        text = f"getelementptr {element}, {self.address}, {code.integer(offset)}"
        return Pointer(code.emit("ptr", text), self.dtype)

    def view(self, dtype: DTypeLike) -> "Pointer":
        return Pointer(self.address, jnp.dtype(dtype))

    def unless(self, condition: Value | bool, other: "Pointer") -> "Pointer":
        return Pointer(self.address.code.select(condition, other.address, self.address), self.dtype)

    def read(self, lanes: int, count: Index | None = None) -> Value:
        """`lanes` elements as they are. From `count` on, nothing is touched and zeros come."""
        code, kind = self.address.code, f"<{lanes} x {ELEMENTS[self.dtype.name]}>"
        if (mask := code.mask(lanes, count)) is None:
            return code.emit(kind, f"load {kind}, {self.address}, align 1")
        arguments = self.address, "i32 1", mask, f"{kind} zeroinitializer"
        return code.call(kind, f"llvm.masked.load.{code.suffix(kind)}.p0", *arguments)

    def write(self, vector: Value, count: Index | None = None) -> None:
        code = self.address.code
        if (mask := code.mask(code.length(vector), count)) is None:
            code.lines.append(f"store {vector}, {self.address}, align 1")
        else:
            name = f"llvm.masked.store.{code.suffix(vector.type)}.p0"
            code.call("void", name, vector, self.address, "i32 1", mask)

    def load(self, count: Index | None = None) -> Value:
        code = self.address.code
        return code.widen(self.read(code.lanes, count))

    def store(self, vector: Value, count: Index | None = None) -> None:
        self.write(self.address.code.narrow(vector, self.dtype), count)

    def prefetch(self) -> None:
        """Starts to bring this line into the second-level cache. Any address is safe."""
        self.address.code.call("void", "llvm.prefetch.p0", self.address, "i32 0", "i32 2", "i32 1")


class Variable:
    """A value that loops and conditions can change. LLVM keeps it in a register."""

    def __init__(self, first: Value) -> None:
        self.code, self.type, self.name = first.code, first.type, first.code.fresh()
        self.code.entry.append(f"{self.name} = alloca {self.type}")
        self.set(first)

    def get(self) -> Value:
        return self.code.emit(self.type, f"load {self.type}, ptr {self.name}")

    def set(self, value: Value) -> None:
        self.code.lines.append(f"store {value}, ptr {self.name}")
