"""From a kernel's Python to machine code that XLA can call, with a cache on disk."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Sequence
from typing import Any

import jax
import llvmlite
from llvmlite import binding as llvm

from cifar_jax.errors import UserError
from cifar_jax.files import atomic, cache_dir
from cifar_jax.ops import handler
from cifar_jax.ops.code import Code
from cifar_jax.ops.machine import Machine, cores
from cifar_jax.ops.values import Index, Value

TASK_BYTES = 1 << 17  # Less work than this is not worth handing to another thread.

_lock = threading.Lock()
_loaded: set[str] = set()


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Code for one exact shape, as independent tasks that each write their own part of the results.

    Subclasses are frozen dataclasses. Calling one on arrays compiles it, if that is still to do.
    """

    machine: Machine

    def results(self) -> Sequence[jax.ShapeDtypeStruct]:
        raise NotImplementedError

    def items(self) -> tuple[int, int]:
        """How many pieces of work there are, such as rows, and how many a task takes."""
        raise NotImplementedError

    def tasks(self) -> int:
        count, each = self.items()
        return -(-count // each)

    def span(self, code: Code, task: Value) -> tuple[Index, Index]:
        """Where a task's items start and end."""
        count, each = self.items()
        return task * each, code.minimum(task * each + each, count)

    def write(self, code: Code, task: Value, *buffers: Any) -> None:
        """Writes the code of one task. `buffers` point at the operands, then at the results."""
        raise NotImplementedError

    def code(self, operand_types: Sequence[Any]) -> Code:
        code, types = Code(self.machine), [*operand_types, *(r.dtype for r in self.results())]
        buffers = [code.buffer(number, dtype) for number, dtype in enumerate(types)]
        self.write(code, Value(code, "i64", "%index"), *buffers)
        return code

    def __call__(self, *operands: jax.Array) -> Sequence[jax.Array]:
        with _lock:
            target = register(self, tuple(operand.dtype for operand in operands))
        return jax.ffi.ffi_call(target, self.results(), vmap_method="sequential")(*operands)


def share(items: int, item_bytes: int) -> int:
    """How many items to give a task, where that choice changes no result."""
    return min(items, max(-(-TASK_BYTES // item_bytes), items // (16 * cores())))


@functools.lru_cache(maxsize=1024)
def register(kernel: Kernel, operand_types: tuple[Any, ...]) -> str:
    """The name holds a hash of the code, so XLA's cache of programs can never mistake a kernel."""
    module = handler.kernel_module(kernel.code(operand_types), kernel.tasks())
    name = f"{type(kernel).__name__}_{_digest(module, kernel.machine)}"
    if name not in _loaded:  # Two kernels can come to the same code.
        module = module.replace("@handler", f"@{name}").replace("@task", f"@{name}_task")
        _load(module, kernel.machine, _engine(kernel.machine))
        pointer = ctypes.CFUNCTYPE(ctypes.c_void_p)(address(name, kernel.machine))
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(pointer), platform="cpu")
        _loaded.add(name)
    return name


def address(function: str, machine: Machine) -> int:
    return _engine(machine).get_function_address(function)


def _load(module: str, machine: Machine, engine: llvm.ExecutionEngine) -> None:
    """Puts the module's code into this process for good."""
    engine.add_object_file(llvm.ObjectFileRef.from_data(_cached_object(module, machine)))
    engine.finalize_object()


@functools.cache
def _engine(machine: Machine) -> llvm.ExecutionEngine:
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target(machine))
    _load(handler.shared_module(machine), machine, engine)
    return engine


def _digest(module: str, machine: Machine) -> str:
    identity = llvmlite.__version__, llvm.get_process_triple(), machine.features, module
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:24]


def _cached_object(module: str, machine: Machine) -> bytes:
    """A file is its code's checksum and then the code, since damaged code must never run."""
    path = cache_dir() / "kernels" / _digest(module, machine)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    compiled = compile_object(module, _target(machine))
    with contextlib.suppress(UserError), atomic(path) as draft:  # The cache only saves time.
        draft.write_bytes(hashlib.sha256(compiled).digest() + compiled)
    return compiled


def _target(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = ",".join(f"+{feature}" for feature in machine.features)
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(features=features, opt=2, jit=True)


def compile_object(module: str, target: llvm.TargetMachine) -> bytes:
    parsed = llvm.parse_assembly(module)
    parsed.triple, parsed.data_layout = target.triple, str(target.target_data)
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(target, options)
    builder.getModulePassManager().run(parsed, builder)
    return target.emit_object(parsed)
