"""Running a compiled function once for each task, on Numba's pool of threads.

`parallel=True` does the same with `prange`, but takes several times as long to compile: it builds
four nested functions, and optimises the whole body again in each.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from heddle.ops.cpu.linking import lowered

_POINTER, _SIZE = ir.IntType(8).as_pointer(), ir.IntType(64)
# The pool calls a NumPy ufunc loop: (arrays, lengths, strides, data). Our one "array" is bytes from
# address 0, so the address and length that a thread gets are its first task and their count.
_LOOP = ir.FunctionType(ir.VoidType(), [*[_SIZE.as_pointer()] * 3, _POINTER])
_PARALLEL_FOR = ir.FunctionType(ir.VoidType(), [_LOOP.as_pointer(), *_LOOP.args, *[_SIZE] * 3])


def _emit_loop(context: Any, module: Any, compiled: Any, shared: Any) -> Any:
    """A ufunc loop that calls `compiled(task, *data)`. Its data is a struct of type `shared`."""
    loop = ir.Function(module, _LOOP, module.get_unique_name("tasks"))
    loop.linkage = "internal"
    loop.attributes.add("noinline")
    builder, (first, count, _, data) = ir.IRBuilder(loop.append_basic_block()), loop.args
    with cgutils.for_range(builder, builder.load(count)) as each:
        tasks, args = cgutils.unpack_tuple(builder, builder.load(builder.bitcast(data, shared)))
        values = builder.add(builder.load(first), each.index), tasks
        values += tuple(cgutils.unpack_tuple(builder, args))
        context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    builder.ret_void()
    context.add_linking_libs(compiled.library.with_callees())
    return loop


def _emit_launch(
    context: Any, builder: Any, compiled: Any, threads: Any, tasks: Any, args: Any
) -> None:
    data = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [tasks, args]))
    loop = _emit_loop(context, builder.module, compiled, data.type)
    spans = [cgutils.alloca_once_value(builder, n) for n in (_SIZE(0), tasks, _SIZE(1))]
    given = *spans, builder.bitcast(data, _POINTER)
    pool = cgutils.get_or_insert_function(builder.module, _PARALLEL_FOR, "numba_parallel_for")
    with builder.if_else(builder.icmp_signed(">", threads, _SIZE(1))) as (several, alone):
        with several:
            builder.call(pool, [loop, *given, _SIZE(0), _SIZE(1), threads])
        with alone:
            builder.call(loop, given)


def launcher(body: Callable[..., None]) -> Callable[..., None]:
    """A function to compile, which calls `body(task, tasks, *args)` for each task.

    With one thread it does not touch the pool, so it is safe in a forked child.
    """

    @intrinsic
    def run_tasks(_: Any, threads: Any, tasks: Any, args: Any) -> Any:
        compiled = lowered(body, (types.int64, types.int64, *args))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            _emit_launch(context, builder, compiled, *values)
            return context.get_dummy_value()

        return types.void(types.int64, types.int64, args), generate

    def launch(threads: int, tasks: int, *args: Any) -> None:
        run_tasks(threads, tasks, args)

    # Its symbols are named after these, and kernels from the cache must not share a symbol.
    launch.__module__, launch.__name__ = body.__module__, body.__name__
    launch.__qualname__ = f"{body.__qualname__}.launch"
    return launch
