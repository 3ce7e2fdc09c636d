"""Machine operations that Numba lacks, in portable LLVM. They take byte offsets and check no bounds."""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A part of a kernel that allocates nothing, so it need not count references to arrays for every word."""
    options: dict[str, Any] = {"forceinline": True, "error_model": "numpy", "_nrt": False}
    return numba.njit(**options)(function)


def _memory_operation(kind: ir.Type, result: Any, emit: Callable[[Any, Any, Any], Any]) -> Any:
    """A kernel function `(array, offset, operand)` that applies `emit` to a pointer into the array."""

    def typer(context: Any, array: Any, offset: Any, operand: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            data = context.make_array(array)(context, builder, arguments[0]).data
            address = builder.gep(builder.bitcast(data, _I8.as_pointer()), [arguments[1]])
            value = emit(builder, builder.bitcast(address, kind.as_pointer()), arguments[2])
            return context.get_dummy_value() if result == types.none else value

        return result(array, types.int64, types.int64), generate

    return intrinsic(typer)


def _prefetch(builder: Any, pointer: Any, _: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])


def _below(builder: Any, pointer: Any, limit: Any) -> Any:
    values = builder.load(pointer, align=1)
    first = builder.insert_element(values.type(None), builder.trunc(limit, _I8), _I32(0))
    limits = builder.shuffle_vector(first, first, ir.VectorType(_I32, 64)(None))
    return builder.bitcast(builder.icmp_unsigned("<", values, limits), _I64)


load = _memory_operation(_I64, types.int64, lambda b, pointer, _: b.load(pointer, align=1))
store = _memory_operation(_I64, types.none, lambda b, pointer, value: b.store(value, pointer, align=1))
# A thread that acquires a released value also sees everything that was written before it.
acquire = _memory_operation(_I64, types.int64, lambda b, pointer, _: b.load_atomic(pointer, "acquire", 8))
release = _memory_operation(_I64, types.none, lambda b, pointer, v: b.store_atomic(v, pointer, "release", 8))
prefetch = _memory_operation(_I8, types.none, _prefetch)
# Bit i of the result says whether byte i of the next 64 is below the operand.
below = _memory_operation(ir.VectorType(_I8, 64), types.int64, _below)
# The operand is the address of the 64 bytes to copy.
copy_64 = _memory_operation(
    ir.VectorType(_I8, 64),
    types.none,
    lambda b, pointer, source: b.store(b.load(b.inttoptr(source, pointer.type), align=1), pointer, align=1),
)


def _bit_count(emit: Callable[[Any, Any], Any]) -> Any:
    def typer(context: Any, bits: Any) -> Any:
        return types.int64(types.int64), lambda context, builder, signature, values: emit(builder, values[0])

    return intrinsic(typer)


trailing_zeros = _bit_count(lambda builder, bits: builder.cttz(bits, ir.IntType(1)(0)))
count_ones = _bit_count(lambda builder, bits: builder.ctpop(bits))
