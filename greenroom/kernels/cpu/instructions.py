"""The pointer and vector types that kernels compute with, and the means to define operations on them in LLVM IR."""

import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from greenroom.kernels.cpu import target
from greenroom.kernels.cpu.target import LANES, Precision
from greenroom.kernels.quantized import Coding

# Annotations for compiled code. Those of pointers also tell `Kernel` what its arguments point to.
Floats: TypeAlias = Annotated[Any, lambda _: torch.float32]
Ints: TypeAlias = Annotated[Any, lambda _: torch.int32]
Longs: TypeAlias = Annotated[Any, lambda _: torch.int64]
Stored: TypeAlias = Annotated[Any, lambda dtype: dtype]  # weights, keys and values, in the model's precision
Operands: TypeAlias = Annotated[Any, target.operand_dtype]  # what multiplies them
Vector: TypeAlias = Any

I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
F32 = ir.FloatType()

# Numba has no 16-bit floats: indexing a pointer to them gives their bits. Quantized weights are bytes.
_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: types.uint16,
    torch.float16: types.uint16,
    torch.int32: types.int32,
    torch.int64: types.int64,
}


class PointerType(types.CPointer):
    """An address that can be indexed and offset, as in C. Unlike an array, it costs nothing to pass or to slice."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        super().__init__(types.uint8 if isinstance(precision, Coding) else _ELEMENTS[precision])
        self.name = f"{precision}*"

    @property
    def key(self) -> Precision:
        return self.precision


class VectorType(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"{element}x{LANES}")


register_model(PointerType)(models.PointerModel)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, lanes_of(manager[kind.element].get_value_type()))


floats, words, mask = VectorType(types.float32), VectorType(types.uint32), VectorType(types.boolean)


class Pointer(NamedTuple):
    """A pointer, as the definition of an instruction sees it."""

    address: ir.Value
    precision: Any  # a `Precision`

    def offset(self, builder: ir.IRBuilder, elements: ir.Value) -> "Pointer":
        return Pointer(builder.gep(self.address, [elements]), self.precision)

    def to(self, builder: ir.IRBuilder, kind: ir.Type) -> ir.Value:
        return builder.bitcast(self.address, kind.as_pointer())


def lanes_of(element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, LANES)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(lanes_of(scalar.type)(None), scalar, I32(0))
    return builder.shuffle_vector(first, first, lanes_of(I32)(None))


def shuffle(builder: ir.IRBuilder, vectors: list[ir.Value], lanes: Sequence[int]) -> ir.Value:
    """The given lanes of one vector, or of two that are joined."""
    return builder.shuffle_vector(vectors[0], vectors[-1], ir.VectorType(I32, len(lanes))(list(lanes)))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic, or a function of the C library."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _accepts(parameter: Any, argument: types.Type) -> bool:
    if parameter is PointerType:
        return isinstance(argument, PointerType)
    if isinstance(argument, types.BaseNamedTuple):
        return argument.instance_class is parameter
    if isinstance(argument, VectorType):
        return argument == parameter
    return isinstance(argument, types.Number | types.Boolean)


def _convert(context: Any, builder: ir.IRBuilder, value: ir.Value, given: types.Type, wanted: Any) -> Any:
    if wanted is PointerType:
        return Pointer(value, given.precision)
    if isinstance(given, types.BaseNamedTuple):
        fields = zip(cgutils.unpack_tuple(builder, value), given, strict=True)
        return wanted(*(Pointer(v, kind.precision) if isinstance(kind, PointerType) else v for v, kind in fields))
    if isinstance(wanted, VectorType) and given != wanted:
        return broadcast(builder, context.cast(builder, value, given, wanted.element))
    return context.cast(builder, value, given, wanted)


def instruction(result: Any, *parameters: Any, operators: tuple[Any, ...] = ()) -> Callable[[Any], Callable[..., Any]]:
    """Make `emit(builder, *arguments)` callable from compiled code, by its name or else as the given `operators`.

    A parameter is a Numba type, `PointerType` for any pointer, or a named tuple's class; a number given for a vector
    fills every lane. `result` is a type, or a function of the arguments' types. Numba's own `intrinsic` cannot define
    an operator without compiling a function around it, which would take much of a cold start.
    """

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        def resolve(_: Any, given: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Any:
            if keywords or len(given) != len(parameters) or not all(map(_accepts, parameters, given)):
                return None
            if operators and not isinstance(given[0], PointerType | VectorType):
                return None
            return (result if isinstance(result, types.Type) else result(*given))(*map(types.unliteral, given))

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> ir.Value:
            arguments = zip(values, signature.args, parameters, strict=True)
            value = emit(builder, *(_convert(context, builder, *argument) for argument in arguments))
            return context.get_dummy_value() if signature.return_type == types.none else value

        for function in operators or (emit,):
            template = type(emit.__name__, (AbstractTemplate,), {"key": function, "generic": resolve})
            infer_global(function, types.Function(template))
            lower_builtin(function, *parameters[: bool(operators)], types.VarArg(types.Any))(lower)
        return emit

    return define


@instruction(lambda pointer, _: pointer, PointerType, types.int64, operators=(operator.add, operator.iadd))
def _offset(builder: ir.IRBuilder, pointer: Pointer, elements: ir.Value) -> ir.Value:
    return pointer.offset(builder, elements).address


@instruction(types.int64, PointerType, PointerType)
def distance(builder: ir.IRBuilder, start: Pointer, end: Pointer) -> ir.Value:
    """In elements."""
    span = builder.sub(builder.ptrtoint(end.address, I64), builder.ptrtoint(start.address, I64))
    return builder.sdiv(span, I64(start.precision.itemsize))


def _cast(result: Callable[[torch.dtype], torch.dtype]) -> Callable[..., Any]:
    @instruction(lambda _, model: PointerType(result(model.precision)), PointerType, PointerType)
    def cast(builder: ir.IRBuilder, pointer: Pointer, model: Pointer) -> ir.Value:
        precision = result(model.precision)
        return pointer.to(builder, F32 if precision == torch.float32 else ir.IntType(8 * precision.itemsize))

    return cast


# Both take (pointer, model), and retype the pointer: to the model's type, or to the type that multiplies it.
cast_like, cast_to_operands = _cast(lambda precision: precision), _cast(target.operand_dtype)


@instruction(types.int64, PointerType)
def pairing(builder: ir.IRBuilder, pointer: Pointer) -> ir.Value:
    """`target.pairing`, as a constant in compiled code."""
    return I64(target.pairing(pointer.precision))


@instruction(types.boolean, PointerType)
def is_given(builder: ir.IRBuilder, pointer: Pointer) -> ir.Value:
    return cgutils.is_not_null(builder, pointer.address)


def prefetch(builder: ir.IRBuilder, pointer: Pointer, level: int = 2) -> None:
    """Start reading a line into that level of the cache. Any address will do, mapped or not."""
    read, locality, data = I32(0), I32(4 - level), I32(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer.to(builder, I32), read, locality, data)
