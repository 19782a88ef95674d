"""How operators behave on a GPU. This shapes cost estimates and grouping, never what may be FP16."""

from enum import Enum, auto


class Kind(Enum):
    HEAVY = auto()
    """Its time is set by its multiply-adds."""
    POINTWISE = auto()
    REDUCE = auto()
    VIEW = auto()
    """Moves no data."""
    OTHER = auto()


_OP_TYPES = {
    Kind.HEAVY: "Attention Conv ConvTranspose DeformConv Einsum Gemm GRU LSTM MatMul RNN",
    Kind.POINTWISE: """Abs Acos Acosh Add And Asin Asinh Atan Atanh BatchNormalization Cast CastLike Ceil Celu Clip Cos
        Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
        LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign
        Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
        BiasAdd BiasGelu BiasSplitGelu FastGelu QuickGelu""",
    Kind.REDUCE: """ArgMax ArgMin GlobalAveragePool GlobalMaxPool GroupNormalization InstanceNormalization
        LayerNormalization LogSoftmax LpNormalization ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
        ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare RMSNormalization Softmax
        BiasSoftmax GroupNorm SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization""",
    Kind.VIEW: "Constant Dropout Flatten Identity Reshape Shape Size Squeeze Unsqueeze",
}
_KINDS = {op_type: kind for kind, names in _OP_TYPES.items() for op_type in names.split()}

KEEPS_VALUES = frozenset(
    {"Cast", "Dropout", "Expand", "Flatten", "Identity", "Neg", "Relu", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
)
"""Operators whose result needs no new rounding once their first input is rounded."""
MOVES_DATA = (
    *("Cast", "CastLike", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape"),
    *("Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze", "Upsample"),
)
"""Operators that arrange the values of their first input anew."""
ROUNDINGS = frozenset({"Ceil", "Floor", "Round", "Sign"})
COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
RANDOM = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def kind_of(op_type: str) -> Kind:
    return _KINDS.get(op_type, Kind.OTHER)
