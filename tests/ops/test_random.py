import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf

from .harness import assert_same, case, fixed, floats, ints, raw, seed, table
from .test_variables import on_resource

seed(__name__)
DRAWS = 20_000
SEED, KEY = fixed(np.int32([7, -3])), fixed(np.uint64([2**63 + 11]))
COUNTER = fixed(np.uint64([2**64 - 2, 5]))  # its low half carries within the tensor
SHAPE = fixed([3, 7])


def same_distribution(ours, theirs):
    """Kolmogorov and Smirnov's test, at a level that chance fails once in 10**12 times."""
    for a, b in zip(ours, theirs, strict=True):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        a, b = np.sort(a.astype("float64").ravel()), np.sort(b.astype("float64").ravel())
        points = np.concatenate([a, b])
        gap = np.abs(np.searchsorted(a, points, "right") - np.searchsorted(b, points, "right")).max() / a.size
        assert gap < np.sqrt(np.log(2e12) / a.size)


def rows_are_shuffled(ours, theirs):
    (a,), (b,) = ours, theirs
    assert sorted(a.tolist()) == sorted(b.tolist()) != a.tolist()


def stateful(op, **arguments):
    return raw(op, check=same_distribution, **arguments)


def multinomial(logits, count, **options):
    return raw("StatelessMultinomial", logits=logits, num_samples=np.int32(count), seed=SEED, **options)


def shuffle(value, alg=1, **options):
    return raw("StatelessShuffle", value=value, key=KEY, counter=COUNTER, alg=alg, **options)


def read_and_skip(state, delta, alg=1, **options):
    build = on_resource(lambda handle, n: tf.raw_ops.RngReadAndSkip(resource=handle, alg=alg, delta=n))
    return case("RngReadAndSkip", build, np.int64(state), np.uint64(delta), **options)


CASES = [
    *(
        raw(op, shape=SHAPE, seed=SEED, dtype=dtype, label=dtype)
        for op in ("StatelessRandomUniform", "StatelessRandomNormal", "StatelessTruncatedNormal")
        for dtype in ("float32", "float64")
    ),
    *(
        raw("StatelessRandomUniform", shape=[9], seed=SEED, dtype=half, label=half)
        for half in ("float16", "bfloat16")
    ),
    *(
        raw(op, shape=SHAPE, key=KEY, counter=COUNTER, alg=1)
        for op in ("StatelessRandomUniformV2", "StatelessRandomNormalV2", "StatelessTruncatedNormalV2")
    ),
    raw("StatelessRandomGetKeyCounter", seed=fixed(np.int64([2**40, -1]))),
    raw("StatelessRandomUniformInt", shape=SHAPE, seed=SEED, minval=np.int32(-5), maxval=np.int32(2**31 - 1)),
    raw(
        "StatelessRandomUniformInt",
        shape=SHAPE,
        seed=SEED,
        minval=np.int32(5),
        maxval=np.int32(5),
        raises=True,
    ),
    raw(
        "StatelessRandomUniformIntV2",
        shape=SHAPE,
        key=KEY,
        counter=COUNTER,
        alg=3,
        minval=np.int64(-9),
        maxval=np.int64(2**50),
    ),
    *(
        raw(op, shape=SHAPE, dtype=dtype, label=dtype, **source)
        for op, source in {
            "StatelessRandomUniformFullInt": {"seed": SEED},
            "StatelessRandomUniformFullIntV2": {"key": KEY, "counter": COUNTER, "alg": 1},
        }.items()
        for dtype in ("int32", "int64", "uint32", "uint64")
    ),
    *(
        multinomial(floats(3, 11, dtype=dtype), 7, label=dtype)
        for dtype in ("float16", "bfloat16", "float32", "float64")
    ),
    multinomial(floats(2, 50_257, low=-9, high=9), 500, output_dtype=tf.int32, label="vocabulary"),
    multinomial(np.float32([[np.nan, 1, np.inf, 0, -np.inf], [-np.inf] * 5]), 20, label="not-finite"),
    multinomial(np.float32([[1e30, 1e30, -3e38], [-2000, -1000, -1001]]), 20, label="extreme"),
    # The whole generator is arithmetic on literals.
    raw("StatelessMultinomial", logits=floats(1, 9), num_samples=1, seed=[3, 4], label="one"),
    multinomial(floats(2, 3), 0, label="no-samples"),
    multinomial(floats(0, 3), 2, label="no-rows"),
    multinomial(floats(2, 0), 1, raises=True),
    multinomial(floats(2, 3), -1, raises=True),
    shuffle(floats(101)),
    shuffle(ints(9, 2, 3), alg=3),
    shuffle(floats(1, 3), label="one-row"),
    shuffle(floats(0), label="empty"),
    shuffle(floats(), label="scalar"),
    shuffle(floats(4), alg=2, raises=True),
    read_and_skip([1, 2, 3], 5),
    read_and_skip([-5, 7, -9, 11], 2**56 + 3, alg=3, label="carries"),
    read_and_skip([1000, 7, 9], 2**64 - 1, label="backwards"),
    read_and_skip([1, 2], 5, raises=True),
    read_and_skip([1, 2, 3], 5, alg=2, raises=True),
    *(
        stateful(op, shape=fixed([DRAWS]), dtype=tf.float32)
        for op in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")
    ),
    stateful("RandomUniformInt", shape=[DRAWS], minval=np.int32(-2), maxval=np.int32(5)),
    stateful("Multinomial", logits=np.float32([[0, 1, -np.inf, 2]]), num_samples=np.int32(DRAWS)),
    case(
        "RandomShuffle",
        tf.random.shuffle,
        np.arange(100, dtype="int32").reshape(50, 2),
        check=rows_are_shuffled,
    ),
]

test_op = table(CASES)


def test_values_are_fresh_for_each_call_node_and_trip():
    @tf.function(input_signature=[])
    def draws():
        iterations = tf.map_fn(lambda _: tf.random.uniform([4]), tf.zeros([3]))
        return tf.concat([iterations, [tf.random.uniform([4]), tf.random.uniform([4])]], 0)

    model = ttf.compile(draws)
    assert len({tuple(row) for _ in range(2) for row in model()}) == 10


def test_a_generator_continues_from_call_to_call():
    generator = tf.random.Generator.from_seed(5, alg="philox")

    @tf.function(input_signature=[])
    def draws():
        in_loop = tf.map_fn(lambda _: generator.uniform([2]), tf.zeros([3]))
        return generator.normal([5]), in_loop, generator.make_seeds(2), generator.uniform([3], 0, 9, tf.int32)

    model = ttf.compile(draws)
    for _ in range(3):
        assert_same(list(model()), [x.numpy() for x in draws()])


@pytest.mark.slow
@pytest.mark.parametrize("alg", [None, "auto_select"])
def test_a_saved_generator_continues_from_its_saved_state(tmp_path, alg):
    module, x = tf.Module(), floats(2, 3)
    module.generator = tf.random.Generator.from_seed(1, alg=alg)
    module.noisy = tf.function(
        lambda x: x + module.generator.normal(tf.shape(x)), input_signature=[tf.TensorSpec([None, 3])]
    )
    module.noisy(x)
    tf.saved_model.save(module, str(tmp_path), signatures=module.noisy)
    model = ttf.compile(tmp_path)
    for rows in (x, x[:1], x):
        assert_same(tf.nest.flatten(model(rows)), [module.noisy(rows).numpy()])
