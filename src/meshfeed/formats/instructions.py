"""Machine instructions that kernels cannot reach from Python. Each is right on any little-endian CPU."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_instruction: Any = intrinsic  # its annotations expect callers to pass `typing`, which Numba supplies

CASTAGNOLI = 0x82F63B78
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def _crc_tables() -> np.ndarray:
    """Row k is the CRC32C of each byte followed by k zero bytes."""
    crc, rows = np.arange(256, dtype=np.int64), []
    for _ in range(8):
        for _ in range(8):
            crc = (crc >> 1) ^ (crc & 1) * CASTAGNOLI
        rows.append(crc)
    return np.array(rows, np.uint32)


CRC_TABLES = _crc_tables()


def _load(context: Any, builder: Any, signature: Any, args: Any, kind: Any, size: int) -> Any:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    position = context.cast(builder, args[1], signature.args[1], types.int64)
    if context.enable_boundscheck:
        for end in (position, builder.add(position, _INT64(size - 1))):
            cgutils.do_boundscheck(context, builder, end, array.nitems)
    return builder.load(builder.bitcast(builder.gep(array.data, [position]), kind.as_pointer()), align=1)


@_instruction
def load_word(typing: Any, data: Any, position: Any) -> Any:
    """The 8 bytes of a contiguous uint8 array at `position`, as an int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _load(context, builder, signature, args, _INT64, 8)

    return types.int64(data, position), emit


@_instruction
def bytes_below_128(typing: Any, data: Any, position: Any) -> Any:
    """One bit for each of the 64 bytes at `position`, set where the byte ends a varint."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), 64)
        loaded = _load(context, builder, signature, args, vector, 64)
        return builder.bitcast(builder.icmp_signed(">=", loaded, ir.Constant(vector, None)), _INT64)

    return types.int64(data, position), emit


@_instruction
def copy_memory(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """`memcpy`, between addresses. Nothing checks them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, target, source, args[2], 1)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), emit


@_instruction
def trailing_zeros(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), emit


@_instruction
def count_ones(typing: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


def _crc_by_table(crc: int, word: int) -> int:
    word, crc = word ^ crc, 0
    for byte in range(8):
        crc ^= CRC_TABLES[7 - byte, (word >> 8 * byte) & 255]
    return crc


@_instruction
def crc_word(typing: Any, crc: Any, word: Any) -> Any:
    """Advance a CRC32C by 8 bytes."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Numba keys its cache by this tuple, so the code never reaches a CPU without the instruction.
        triple, _, features = context.codegen().magic_tuple()
        if not (triple.startswith("x86_64") and "+crc32" in features.split(",")):
            return context.compile_internal(builder, _crc_by_table, signature, args)
        kind = ir.FunctionType(_INT64, [_INT64, _INT64])
        instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.sse42.crc32.64.64")
        return builder.call(instruction, args)

    return types.int64(types.int64, types.int64), emit
