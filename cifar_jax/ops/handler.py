"""What XLA calls: a handler of its foreign function interface (FFI).

It shares a kernel's tasks out over XLA's own threads. The tasks are cut into one run for each
thread. A core always starts on the same run, so it meets the images that the last layer left in
its cache, and then helps with the other runs. Whichever thread completes the last task tells XLA
through a future. No thread ever waits for another, so several devices can share one pool.

The numbers below count 64-bit words in the structures of jaxlib's `xla/ffi/api/c_api.h`, at
version 0.3. Later minor versions only add to them.
"""

import enum
import sys

from cifar_jax.ops.code import LINE, Code
from cifar_jax.ops.machine import Machine
from cifar_jax.ops.values import Index, Value, Variable

MINOR_VERSION = 3
Frame = enum.IntEnum(
    "Frame", {"EXTENSION": 1, "API": 2, "CONTEXT": 3, "OPERANDS": 5, "RESULTS": 10, "FUTURE": 21}
)
Api = enum.IntEnum(
    "Api", {"DESTROY_ERROR": 8, "SCHEDULE": 17, "THREADS": 18, "NEW_FUTURE": 19, "FULFIL": 20}
)
LIST_LENGTH, LIST_ITEMS, BUFFER_DATA, EXTENSION_KIND, EXTENSION_METADATA = 2, 4, 3, 1, 3
# Our own record of one call, which the last thread to leave frees.
Job = enum.IntEnum(
    "Job", "DONE HOLDERS THREADS COUNTERS FUTURE API TASK TASKS SCRATCH BUFFERS", start=0
)
# A block of scratch memory that is kept between calls, for one thread at a time.
Slot = enum.IntEnum("Slot", "TAKEN SIZE BLOCK", start=0)
SLOTS = 509


def shared_module(machine: Machine) -> str:
    """`dispatch` and `work`, which all kernels use. Addresses are held as integers."""
    dispatch, work = Code(machine), Code(machine)
    _dispatch(dispatch, *(Value(dispatch, "i64", f"%{name}") for name in ("f", "t", "n", "s")))
    _work(work, Value(work, "i64", "%job"))
    declarations = {**dispatch.globals, **work.globals}
    del declarations["work"]
    return "\n".join(
        [
            *declarations.values(),
            dispatch.function("dispatch(i64 %f, i64 %t, i64 %n, i64 %s)"),
            work.function("work(i64 %job)"),
        ]
    )


def kernel_module(task: Code, tasks: int) -> str:
    """A kernel's `task`, and the `handler` that runs it `tasks` times."""
    return "\n".join(
        [
            *task.globals.values(),
            task.function("task(ptr noalias %buffers, ptr noalias %scratch, i64 %index)"),
            "declare void @dispatch(i64, ptr, i64, i64)",
            "define ptr @handler(i64 %frame) {",
            f"call void @dispatch(i64 %frame, ptr @task, i64 {tasks}, i64 {task.scratch_bytes})",
            "ret ptr null }",
        ]
    )


def _dispatch(code: Code, frame: Value, task: Value, tasks: Value, scratch: Value) -> None:
    extension, describing = _get(frame, Frame.EXTENSION), Variable(code.integer(0))
    with (
        code.when(extension.differs(0)),
        code.when((_get(extension, EXTENSION_KIND) & 0xFF).equals(1)),
    ):
        # On registering, XLA asks for the version, the traits and the type of any state.
        metadata = _get(extension, EXTENSION_METADATA)
        for word, value in enumerate((24, 0, MINOR_VERSION << 32, 0, 0), start=1):
            _set(metadata, word, value)
        describing.set(code.integer(1))

    with code.when(describing.get().equals(0)):
        api, context = _get(frame, Frame.API), _get(frame, Frame.CONTEXT)
        lists = [frame + 8 * Frame.OPERANDS, frame + 8 * Frame.RESULTS]
        operands, results = (_get(each, LIST_LENGTH) for each in lists)
        pool = _stack(code)
        _set(pool, 0, 1)  # Stays so if XLA has no pool.
        _ask(api, Api.THREADS, context, pool)
        threads = code.maximum(1, code.minimum(_get(pool, 0), tasks))
        future = _ask(api, Api.NEW_FUTURE, 0)
        _set(frame, Frame.FUTURE, future)

        first_counter = Job.BUFFERS + operands + results
        job = code.call("i64", "malloc", 8 * first_counter + LINE * (threads + 1))
        counters = job + 8 * first_counter + LINE
        fields = 0, threads, threads, counters, future, api, task, tasks, scratch
        for word, field in enumerate(fields):
            _set(job, word, field)
        for each, first, count in (
            (lists[0], code.integer(0), operands),
            (lists[1], operands, results),
        ):
            for i in code.range(0, count):
                buffer = _get(_get(each, LIST_ITEMS), i)
                _set(job, Job.BUFFERS + first + i, _get(buffer, BUFFER_DATA))
        for run in code.range(0, threads):
            _set(counters + LINE * run, 0, run * tasks // threads)
        work = Value(code, "ptr", "@work").cast("ptrtoint", "i64")
        for _ in code.range(1, threads):
            _ask(api, Api.SCHEDULE, context, work, job)
        code.call("void", "work", job)


def _work(code: Code, job: Value) -> None:
    tasks, threads, done = _get(job, Job.TASKS), _get(job, Job.THREADS), Variable(code.integer(0))
    task, buffers = _get(job, Job.TASK).cast("inttoptr", "ptr").name, job + 8 * Job.BUFFERS
    slot = _take_scratch(code, _get(job, Job.SCRATCH) + LINE)
    scratch = (_get(slot, Slot.BLOCK) + (LINE - 1)) & -LINE
    home = slot // LINE  # Stands for the thread, where the system cannot name the core.
    if sys.platform == "linux":
        home = code.call("i32", "sched_getcpu").cast("zext", "i64")
    for turn in code.range(0, threads):
        run = (home + turn) % threads
        counter, end = _get(job, Job.COUNTERS) + LINE * run, (run + 1) * tasks // threads
        index = Variable(_atomic("add", counter, 0, 1))
        for _ in code.repeat(lambda: index.get() < end):  # noqa: B023
            code.emit("void", f"call void {task}({buffers}, {scratch}, {index.get()})")
            done.set(done.get() + 1)
            index.set(_atomic("add", counter, 0, 1))
    _atomic("xchg", slot, Slot.TAKEN, 0)
    before = _atomic("add", job, Job.DONE, done.get())
    with code.when((before < tasks) & (before + done.get()).equals(tasks)):
        _ask(_get(job, Job.API), Api.FULFIL, _get(job, Job.FUTURE))
    with code.when(_atomic("add", job, Job.HOLDERS, -1).equals(1)):
        code.call("void", "free", job)


def _take_scratch(code: Code, size: Value) -> Value:
    """Claims a slot whose block has `size` bytes or more. In a used heap, `malloc` is too slow.

    The search starts from the address of the stack, so a thread tends to get its own block again.
    """
    code.globals["slots"] = (
        f"@slots = internal global [{SLOTS * LINE} x i8] zeroinitializer, align 64"
    )
    slots = Value(code, "ptr", "@slots").cast("ptrtoint", "i64")
    number = Variable(_stack(code) // 2**21)

    def slot() -> Value:
        return slots + number.get() % SLOTS * LINE

    for _ in code.repeat(lambda: _atomic("xchg", slot(), Slot.TAKEN, 1).equals(1)):
        number.set(number.get() + 1)
    with code.when(_get(slot(), Slot.SIZE) < size):
        code.call("void", "free", _get(slot(), Slot.BLOCK))
        _set(slot(), Slot.BLOCK, code.call("i64", "malloc", size))
        _set(slot(), Slot.SIZE, size)
    return slot()


def _stack(code: Code) -> Value:
    """The address of five words on the stack."""
    name = code.fresh()
    code.entry.append(f"{name} = alloca [5 x i64]")
    return Value(code, "ptr", name).cast("ptrtoint", "i64")


def _ask(api: Value, function: int, *arguments: Index) -> Value:
    """Calls XLA, and returns the first argument, which it may have set. Errors are dropped."""
    code, request = api.code, _stack(api.code)
    for word, value in enumerate((16 + 8 * len(arguments), 0, *arguments)):
        _set(request, word, value)
    error = code.emit(
        "i64", f"call i64 {_get(api, function).cast('inttoptr', 'ptr').name}({request})"
    )
    if function != Api.DESTROY_ERROR:
        with code.when(error.differs(0)):
            _ask(api, Api.DESTROY_ERROR, error)
    return _get(request, 2)


def _address(base: Value, word: Index) -> Value:
    return (base + 8 * word).cast("inttoptr", "ptr")


def _get(base: Value, word: Index) -> Value:
    return base.code.emit("i64", f"load i64, {_address(base, word)}")


def _set(base: Value, word: Index, value: Index) -> None:
    base.code.emit("void", f"store {base.code.integer(value)}, {_address(base, word)}")


def _atomic(operation: str, base: Value, word: int, amount: Index) -> Value:
    """Returns the value before."""
    text = f"atomicrmw {operation} {_address(base, word)}, {base.code.integer(amount)} acq_rel"
    return base.code.emit("i64", text)
