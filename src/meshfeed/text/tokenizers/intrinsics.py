"""The machine operations of the table of words. Each takes an array, a byte offset and an operand."""

from numba import types

from meshfeed.core.intrinsics import I64, memory_operation

load = memory_operation(I64, types.int64, lambda b, pointer, _: b.load(pointer, align=1))
store = memory_operation(I64, types.none, lambda b, pointer, value: b.store(value, pointer, align=1))
# A thread that acquires a released value also sees everything that was written before it.
acquire = memory_operation(I64, types.int64, lambda b, pointer, _: b.load_atomic(pointer, "acquire", 8))
release = memory_operation(I64, types.none, lambda b, pointer, v: b.store_atomic(v, pointer, "release", 8))
