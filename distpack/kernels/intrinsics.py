"""LLVM operations that numba does not expose. Indices are in items, with no bounds checks."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# An unsigned index skips numba's check for negative indices: `array[ix(i)]`.
ix = np.uint64

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _emit_address(
    context: Any, builder: Any, array_type: Any, array_and_index: Any, item_type: Any
) -> Any:
    array, index = array_and_index
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), item_type.as_pointer())


@intrinsic
def load_uint64(_: Any, array: Any, index: Any) -> Any:
    """Return the eight bytes at `index` as a little-endian integer."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, array, args, _I64), align=1)

    return types.uint64(array, types.int64), generate_code


@intrinsic
def store_uint64(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write `value` to the eight bytes at `index`, in little-endian order."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _emit_address(context, builder, array, args[:2], _I64), align=1)

    return types.void(array, types.int64, types.uint64), generate_code


@intrinsic
def store_release(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write a uint64 atomically, after every earlier write of this thread."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_address(context, builder, array, args[:2], _I64)
        builder.store_atomic(args[2], address, "release", 8)

    return types.void(array, types.int64, types.uint64), generate_code


@intrinsic
def load_acquire(_: Any, array: Any, index: Any) -> Any:
    """Read a uint64 atomically. Later reads see every write that preceded its `store_release`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(_emit_address(context, builder, array, args, _I64), "acquire", 8)

    return types.uint64(array, types.int64), generate_code


@intrinsic
def find_min_of_64(_: Any, array: Any, index: Any) -> Any:
    """Return the minimum of the 64 int32 at `index`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_I32, 64)
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_I32, [vector]), "llvm.vector.reduce.smin.v64i32"
        )
        values = builder.load(_emit_address(context, builder, array, args, vector), align=4)
        return builder.sext(builder.call(function, [values]), _I64)

    return types.int64(array, types.int64), generate_code


@intrinsic
def copy_32_bytes(_: Any, source: Any, start: Any, target: Any, target_start: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_I8, 32)
        value = builder.load(_emit_address(context, builder, source, args[:2], vector), align=1)
        builder.store(value, _emit_address(context, builder, target, args[2:], vector), align=1)

    return types.void(source, types.int64, target, types.int64), generate_code


@intrinsic
def copy_items(_: Any, source: Any, start: Any, target: Any, target_start: Any, count: Any) -> Any:
    """Copy `count` items with memcpy. `source` and `target` must have the same dtype."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.raw_memcpy(
            builder,
            _emit_address(context, builder, target, args[2:4], _I8),
            _emit_address(context, builder, source, args[:2], _I8),
            args[4],
            source.dtype.bitwidth // 8,
        )

    return types.void(source, types.int64, target, types.int64, types.int64), generate_code


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _emit_address(context, builder, array, args, _I8)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])

    return types.void(array, types.int64), generate_code


@intrinsic
def match_64_bytes(_: Any, array: Any, index: Any, bits: Any, value: Any) -> Any:
    """Return a mask whose bit `i` is set if `array[index + i] & bits == value`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = ir.VectorType(_I8, 64)

        def broadcast_byte(byte: Any) -> Any:
            first_lane = builder.insert_element(vector(ir.Undefined), byte, _I32(0))
            return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(_I32, 64)(None))

        loaded = builder.load(_emit_address(context, builder, array, args[:2], vector), align=1)
        equal = builder.icmp_unsigned(
            "==", builder.and_(loaded, broadcast_byte(args[2])), broadcast_byte(args[3])
        )
        return builder.bitcast(equal, _I64)

    return types.uint64(array, types.int64, types.uint8, types.uint8), generate_code


@intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit, or 64 if `mask` is 0."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate_code


@intrinsic
def count_leading_zeros(_: Any, mask: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctlz(args[0], ir.IntType(1)(0))

    return types.int64(types.uint64), generate_code


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.uint64), generate_code


@intrinsic
def folded_multiply(_: Any, left: Any, right: Any) -> Any:
    """Return the XOR of the two halves of the 128-bit product, a fast and strong bit mixer."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        int128 = ir.IntType(128)
        product = builder.mul(builder.zext(args[0], int128), builder.zext(args[1], int128))
        high_half = builder.trunc(builder.lshr(product, int128(64)), _I64)
        return builder.xor(high_half, builder.trunc(product, _I64))

    return types.uint64(types.uint64, types.uint64), generate_code
