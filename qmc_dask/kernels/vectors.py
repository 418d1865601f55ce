"""A 64-byte vector of floats as a Numba type, so that kernels read as ordinary arithmetic.

Numba does not vectorise short loops. LLVM splits these vectors to fit any CPU. A scalar that meets a
vector is broadcast in the vector's precision, so one source serves float32 and float64. Nothing here
checks bounds: arrays are padded to whole vectors by `aligned`.

A *wide* vector holds a whole line of a matrix, which then stays in registers. Its width is part of its type, so a
kernel that uses one is compiled for each width that it meets.
"""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as _intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

BYTES = 64
type Array = np.ndarray
type Vector = Any
type Width = tuple[int, ...]  # One item for each 64 bytes, since Numba knows the length of a tuple from its type.
intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = _intrinsic


def padded(width: int, dtype: DTypeLike) -> int:
    """Round a width up to whole vectors."""
    per_vector = BYTES // np.dtype(dtype).itemsize
    return -(-width // per_vector) * per_vector


def aligned(height: int, width: int, dtype: DTypeLike) -> Array:
    """A matrix of zeros whose rows are whole vectors, each on its own cache line."""
    width = padded(width, dtype)
    size = height * width * np.dtype(dtype).itemsize
    raw = np.zeros(size + BYTES, np.uint8)
    start = -raw.ctypes.data % BYTES
    return raw[start : start + size].view(dtype).reshape(height, width)


def blank(matrix: Array, dtype: DTypeLike | None = None) -> Array:
    """Aligned zeros with room for a matrix."""
    return aligned(len(matrix), matrix.shape[1], dtype or matrix.dtype)


def pad(matrix: Array, dtype: DTypeLike) -> Array:
    """An aligned copy of a matrix."""
    copy = blank(matrix, dtype)
    copy[:, : matrix.shape[1]] = matrix
    return copy


def width_of(matrix: Array) -> Width:
    return (0,) * (matrix.shape[1] * matrix.itemsize // BYTES)


class VectorType(types.Type):
    def __init__(self, dtype: Any, count: int = 1) -> None:
        self.dtype, self.count = dtype, count
        self.lanes = count * 8 * BYTES // dtype.bitwidth
        self.floats = ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), self.lanes)
        self.integers = ir.VectorType(ir.IntType(dtype.bitwidth), self.lanes)
        super().__init__(f"Vector({dtype}, {count})")

    def __reduce__(self) -> tuple[Any, ...]:
        return VectorType, (self.dtype, self.count)


@register_model(VectorType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, vector.floats)


def _shuffle(builder: Any, a: Any, b: Any, order: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), list(order)))


def _broadcast(context: Any, builder: Any, value: Any, given: Any, vector: VectorType) -> Any:
    if isinstance(given, VectorType):
        return value
    scalar = context.cast(builder, value, given, vector.dtype)
    first = builder.insert_element(vector.floats(ir.Undefined), scalar, ir.IntType(32)(0))
    return _shuffle(builder, first, first, [0] * vector.lanes)


def _lanewise(emit: Callable[..., Any], *given: Any) -> tuple[Any, Callable[..., Any]]:
    """The signature and code generator of an operation on vectors and scalars."""
    vector = next(argument for argument in given if isinstance(argument, VectorType))

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_broadcast(context, builder, *pair, vector) for pair in pairs))

    return vector(*given), generate


def _call(builder: Any, name: str, x: Any) -> Any:
    suffix = f"v{x.type.count}{x.type.element.intrinsic_name}"
    kind = ir.FunctionType(x.type, [x.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.{suffix}"), [x])


def _define(functions: list[Any], emit: Callable[..., Any]) -> None:
    """Teach Python's own operators and functions to take vectors."""

    def result(*given: Any) -> Any:
        return next((argument for argument in given if isinstance(argument, VectorType)), None)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _lanewise(emit, *signature.args)[1](context, builder, signature, values)

    unary = emit.__code__.co_argcount == 2
    typer = (lambda x: result(x)) if unary else (lambda x, y: result(x, y))
    mixed = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]
    for function in functions:
        type_callable(function)(lambda context: typer)
        for arguments in [(VectorType,)] if unary else mixed:
            lower_builtin(function, *arguments)(lower)


_FUSED = ("contract",)
_define([operator.add, operator.iadd], lambda builder, x, y: builder.fadd(x, y, flags=_FUSED))
_define([operator.sub, operator.isub], lambda builder, x, y: builder.fsub(x, y, flags=_FUSED))
_define([operator.mul, operator.imul], lambda builder, x, y: builder.fmul(x, y, flags=_FUSED))
_define([operator.truediv], lambda builder, x, y: builder.fdiv(x, y))
_define([operator.neg], lambda builder, x: builder.fneg(x))
_define([abs], lambda builder, x: _call(builder, "fabs", x))
_define([math.sqrt], lambda builder, x: _call(builder, "sqrt", x))
_define([np.rint], lambda builder, x: _call(builder, "rint", x))
_define([np.minimum], lambda builder, x, y: builder.select(builder.fcmp_ordered("<", y, x), y, x))
_define([np.maximum], lambda builder, x, y: builder.select(builder.fcmp_ordered(">", y, x), y, x))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Where the vector at ``array[index]`` starts, given the array and the index as the first arguments."""
    kind, index = signature.args[:2]
    given = [(values[1], index)]
    if isinstance(index, types.BaseTuple):
        given = list(zip(cgutils.unpack_tuple(builder, values[1]), index, strict=True))
    indices = [context.cast(builder, *pair, types.intp) for pair in given]
    indices += [context.get_constant(types.intp, 0)] * (kind.ndim - len(indices))
    array = context.make_array(kind)(context, builder, values[0])
    return cgutils.get_item_pointer(context, builder, kind, array, indices)


def _loader(vector: VectorType) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(_address(context, builder, signature, values), vector.floats.as_pointer())
        return builder.load(address, align=4)

    return generate


def _put(builder: Any, x: Any, address: Any) -> None:
    builder.store(x, builder.bitcast(address, x.type.as_pointer()), align=4)


def _vector_for(like: Any) -> VectorType:
    return like if isinstance(like, VectorType) else VectorType(like.dtype)


@intrinsic
def simd_width(_: Any, like: Any) -> Any:
    """The lanes of a vector, or how many of an array's numbers fill one."""
    count = _vector_for(like).lanes
    return types.intp(like), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def zeros(_: Any, like: Any) -> Any:
    """Like another vector, or in an array's precision."""
    vector = _vector_for(like)
    return vector(like), lambda *_: vector.floats(None)


@intrinsic
def wide_zeros(_: Any, array: Any, width: Any) -> Any:
    vector = VectorType(array.dtype, len(width))
    return vector(array, width), lambda *_: vector.floats(None)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The vector that starts at ``array[index]``."""
    vector = VectorType(array.dtype)
    return vector(array, index), _loader(vector)


@intrinsic
def load_like(_: Any, array: Any, index: Any, like: Any) -> Any:
    """As `load`, but as wide as another vector."""
    return like(array, index, like), _loader(like)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector, starting at ``array[index]``."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        _put(builder, values[2], _address(context, builder, signature, values))

    return types.void(array, index, vector), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring the vector at ``array[index]`` into the cache, and go on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, word = (
            builder.bitcast(_address(context, builder, signature, values), cgutils.voidptr_t),
            ir.IntType(32),
        )
        kind = ir.FunctionType(ir.VoidType(), [address.type, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, word(0), word(3), word(1)])  # To be read, kept close, and as data.

    return types.void(array, index), generate


@intrinsic
def read(_: Any, array: Any, index: Any) -> Any:
    """``array[index]`` without the test for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        index = context.cast(builder, values[1], signature.args[1], types.intp)
        data = context.make_array(signature.args[0])(context, builder, values[0]).data
        return builder.load(builder.gep(data, [index]))

    return array.dtype(array, index), generate


@intrinsic
def positive(_: Any, test: Any, then: Any, otherwise: Any) -> Any:
    """``then`` in the lanes where ``test`` is above zero, and ``otherwise`` in the rest."""

    def emit(builder: Any, test: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", test, test.type(None)), then, otherwise)

    return _lanewise(emit, test, then, otherwise)


@intrinsic
def any_above(_: Any, x: Any, bound: Any) -> Any:
    """Whether any lane exceeds a scalar."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        above = builder.fcmp_ordered(">", values[0], _broadcast(context, builder, values[1], bound, x))
        return builder.icmp_unsigned("!=", builder.bitcast(above, ir.IntType(x.lanes)), ir.IntType(x.lanes)(0))

    return types.boolean(x, bound), generate


def _fold(builder: Any, x: Any, size: int) -> Any:
    """Add the equal pieces of a vector until `size` lanes are left, which is a power of two."""
    while (lanes := x.type.count) > size:
        piece = min(lanes & -lanes, lanes // 2)
        x = reduce(builder.fadd, (_shuffle(builder, x, x, range(k, k + piece)) for k in range(0, lanes, piece)))
    return x


@intrinsic
def total(_: Any, x: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(_fold(builder, values[0], 1), ir.IntType(32)(0))

    return x.dtype(x), generate


@intrinsic
def store_totals(_: Any, array: Any, index: Any, four: Any) -> Any:
    """Write the totals of four vectors side by side, with half the shuffles of four calls to `total`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        size = VectorType(array.dtype).lanes // 2

        def merge(x: Any, y: Any) -> Any:
            even = [side + group + k for group in range(0, size, 4) for side in (0, size) for k in (0, 2)]
            return builder.fadd(_shuffle(builder, x, y, even), _shuffle(builder, x, y, [k + 1 for k in even]))

        a, b, c, d = (_fold(builder, x, size) for x in cgutils.unpack_tuple(builder, values[2]))
        sums = _fold(builder, merge(merge(a, b), merge(c, d)), 4)
        _put(builder, sums, _address(context, builder, signature, values))

    return types.void(array, index, four), generate


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """2 to the power of whole numbers within the normal range."""
    info = np.finfo(str(exponent.dtype))

    def emit(builder: Any, x: Any) -> Any:
        # Adding 2^nmant leaves the biased exponent in the lowest bits, with no conversion to integers.
        biased = builder.fadd(x, x.type(2.0**info.nmant + info.maxexp - 1))
        bits = builder.shl(builder.bitcast(biased, exponent.integers), exponent.integers(int(info.nmant)))
        return builder.bitcast(bits, x.type)

    return _lanewise(emit, exponent)


@intrinsic
def binary_exponent(_: Any, number: Any) -> Any:
    """The floor of the base-2 logarithm of positive numbers."""
    info = np.finfo(str(number.dtype))

    def emit(builder: Any, x: Any) -> Any:
        bits = builder.lshr(builder.bitcast(x, number.integers), number.integers(int(info.nmant)))
        narrow = builder.trunc(bits, ir.VectorType(ir.IntType(32), number.lanes))
        return builder.fsub(builder.sitofp(narrow, x.type), x.type(info.maxexp - 1.0))

    return _lanewise(emit, number)


def polynomial(fit: Callable[[int], Array], single: int, double: int) -> Callable[[Vector], Vector]:
    """A polynomial on vectors, whose coefficients `fit(degree)` finds when it is first compiled.

    `single` and `double` are the degrees for float32 and float64.
    """

    def evaluate(_: Any, x: Any) -> Any:
        def emit(builder: Any, x: Any) -> Any:
            # Estrin's scheme, whose chain of dependent operations is far shorter than Horner's.
            terms = [x.type(float(c)) for c in fit(single if x.type.count == 16 else double)]
            while len(terms) > 1:
                pairs = zip(terms[::2], terms[1::2], strict=False)
                merged = [builder.fadd(a, builder.fmul(b, x, flags=_FUSED), flags=_FUSED) for a, b in pairs]
                terms, x = merged + terms[2 * len(merged) :], builder.fmul(x, x)
            return terms[0]

        return _lanewise(emit, x)

    return intrinsic(evaluate)
