import keras
import numpy as np
import pytest
import tensorflow as tf

from .harness import case, fixed, floats, ints, raw, seed, table

seed(__name__)

TIME, BATCH, DEPTH, UNITS = 4, 2, 5, 3


def lstm_operands(*steps, dtype="float32"):
    shapes = {"x": (*steps, BATCH, DEPTH), "cs_prev": (BATCH, UNITS), "h_prev": (BATCH, UNITS)}
    shapes |= {
        "w": (DEPTH + UNITS, 4 * UNITS),
        "wci": (UNITS,),
        "wcf": (UNITS,),
        "wco": (UNITS,),
        "b": (4 * UNITS,),
    }
    return {name: floats(*shape, low=-1, high=1, dtype=dtype) for name, shape in shapes.items()}


def short_lstm(length):
    """Past the length TensorFlow writes only the state and the output."""
    operands = lstm_operands(TIME)

    def build(length, *fed):
        results = tf.raw_ops.BlockLSTM(seq_len_max=length, **dict(zip(operands, fed, strict=True)))
        return [results.cs, results.h]

    return case("BlockLSTM", build, np.int64(length), *operands.values(), label=f"length-{length}")


def cudnn(op, mode, layers=1, directions=1, lengths=(), time_major=True):
    """TensorFlow has no CPU kernel. The reference is Keras's cells, with the weights before packing."""

    def cell(depth):
        kind = {"lstm": keras.layers.LSTMCell, "gru": keras.layers.GRUCell}.get(mode)
        made = (
            kind(UNITS) if kind else keras.layers.SimpleRNNCell(UNITS, activation=mode.removeprefix("rnn_"))
        )
        made.build((BATCH, depth))
        return made

    gates = {"lstm": [0, 1, 2, 3], "gru": [1, 0, 2]}.get(mode, [0])  # where Keras keeps each of cuDNN's
    depths = [DEPTH] * directions + [UNITS * directions] * (directions * (layers - 1))
    width = len(gates) * UNITS
    weights = [
        [floats(*shape, low=-1, high=1) for shape in ((depth, width), (UNITS, width), (2, width))]
        for depth in depths
    ]

    def packed(matrix):
        return np.concatenate([np.split(matrix, len(gates), -1)[gate].T.ravel() for gate in gates])

    matrices = [packed(matrix) for layer in weights for matrix in layer[:2]]
    params = np.concatenate(matrices + [packed(bias) for layer in weights for bias in layer[2]])
    cells = [cell(depth) for depth in depths]
    outputs = 3 if mode == "lstm" else 2

    def swapped(x):
        return x if time_major else tf.transpose(x, [1, 0, 2])

    def build(x, h, c, *fed):
        extra = {"sequence_lengths": fed[0], "time_major": time_major} if fed else {}
        direction = "bidirectional" if directions == 2 else "unidirectional"
        x, h, c = map(swapped, (x, h, c))
        results = getattr(tf.raw_ops, op)(
            input=x, input_h=h, input_c=c, params=params, rnn_mode=mode, direction=direction, **extra
        )
        return list(map(swapped, results[:outputs]))

    def run(n, steps, states):
        made, (kernel, recurrent, biases) = cells[n], weights[n]
        values = [kernel, recurrent, biases if mode == "gru" else biases.sum(0)]
        results = [None] * TIME
        for t in range(TIME)[:: -1 if n % directions else 1]:
            (y, new), _ = made.stateless_call(
                values, [np.zeros(v.shape, v.dtype) for v in made.non_trainable_variables], steps[t], states
            )
            going = np.reshape(lengths or [TIME] * BATCH, (-1, 1)) > t
            results[t], states = (
                tf.where(going, y, 0),
                [tf.where(going, *pair) for pair in zip(new, states, strict=True)],
            )
        return tf.stack(results), states

    def reference(x, h, c, *fed):
        finals = []
        for first in range(0, len(depths), directions):
            runs = [run(n, x, [h[n], c[n]][: outputs - 1]) for n in range(first, first + directions)]
            x = tf.concat([y for y, _ in runs], -1)
            finals += [states for _, states in runs]
        return [x, *map(tf.stack, zip(*finals, strict=True))]

    states = [fixed(floats(len(depths), BATCH, UNITS)) for _ in range(2)]
    fed = [np.int32(lengths)] if lengths else []
    return case(op, build, floats(TIME, BATCH, DEPTH), *states, *fed, reference=reference, label=mode)


def decode(logits, lengths, **options):
    return raw("CTCGreedyDecoder", inputs=logits, sequence_length=np.int32(lengths), **options)


CASES = [
    raw("LSTMBlockCell", **lstm_operands(), forget_bias=0.0, cell_clip=0.4, use_peephole=True),
    short_lstm(2),
    raw(
        "GRUBlockCell",
        x=floats(BATCH, DEPTH),
        h_prev=floats(BATCH, UNITS),
        w_ru=floats(DEPTH + UNITS, 2 * UNITS),
        w_c=floats(DEPTH + UNITS, UNITS),
        b_ru=floats(2 * UNITS),
        b_c=floats(UNITS),
    ),
    cudnn("CudnnRNN", "lstm"),
    decode(floats(9, 3, 3), [9, 0, 5], merge_repeated=True),
]

SWEEP = [
    raw("LSTMBlockCell", **lstm_operands()),
    raw("LSTMBlockCell", **lstm_operands() | {"b": floats(UNITS)}, raises=True),
    raw("BlockLSTM", seq_len_max=TIME, **lstm_operands(TIME), cell_clip=-1.0),
    raw("BlockLSTMV2", seq_len_max=np.int64(TIME), **lstm_operands(TIME), use_peephole=True),
    short_lstm(0),
    cudnn("CudnnRNN", "rnn_relu", layers=2, directions=2),
    cudnn("CudnnRNNV2", "rnn_tanh"),
    cudnn("CudnnRNNV3", "gru", directions=2, lengths=(2, 4), time_major=False),
    decode(ints(9, 2, 4, low=0, high=2, dtype="float64"), [7, 9], blank_index=0),
    decode(floats(2, 1, 1), [2], label="all-blank"),
    decode(floats(2, 1, 3), [3], raises=True),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))
