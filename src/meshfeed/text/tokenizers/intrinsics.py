"""The machine operations of the table of words. Each takes an array, a byte offset and an operand."""

from llvmlite import ir
from numba import types

from meshfeed.core.intrinsics import I8, I64, emit_prefetch, memory_operation

load = memory_operation(I64, types.int64, lambda b, pointer, _: b.load(pointer, align=1))
store = memory_operation(I64, types.none, lambda b, pointer, value: b.store(value, pointer, align=1))
# A thread that acquires a released value also sees everything that was written before it.
acquire = memory_operation(I64, types.int64, lambda b, pointer, _: b.load_atomic(pointer, "acquire", 8))
release = memory_operation(I64, types.none, lambda b, pointer, v: b.store_atomic(v, pointer, "release", 8))
prefetch = memory_operation(I8, types.none, lambda b, pointer, _: emit_prefetch(b, pointer))
# The operand is the address of the 64 bytes to copy.
copy_64 = memory_operation(
    ir.VectorType(I8, 64),
    types.none,
    lambda b, pointer, source: b.store(b.load(b.inttoptr(source, pointer.type), align=1), pointer, align=1),
)
