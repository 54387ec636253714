"""Random numbers. Stateless ops give TensorFlow's values; stateful ones, fresh values on each call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..emit import Builder, Dim, Tensor, dims, indexing, maths, sorting
from ..emit.kernel import Local, loop, when
from ..emit.scan import scan
from ..emit.values import Variable
from ..errors import GraphError
from ..symbolic import dtypes
from .lib import philox
from .lib.philox import RandomStream
from .registry import rule

Source = Callable[[], RandomStream]
Sampler = Callable[[RandomStream, Any, str], Any]

UNSEEDED = "`seed` and `seed2` do not make the values repeat"
_PHILOX, _AUTOMATIC = 1, 3
_LEAST_EXPONENT = -708.0  # a little lower, exp is subnormal
# log(2) in two parts, the first short enough that its product with an exponent is exact.
_LOG2_HIGH, _LOG2_LOW = 0.693359375, -2.121944400546905827679e-4
_EXP_SERIES = [1 / math.factorial(n) for n in reversed(range(14))]


def fresh(b: Builder) -> Source:
    # As a tensor: TVM's passes for CUDA take minutes over Philox's rounds of a dim.
    key = b.full([], philox.fresh_key(b), "uint64")
    return lambda: RandomStream(*(maths.scalar(part, "uint64") for part in (key[()], 0, 0)))


def seeded(b: Builder, seed: Tensor) -> Source:
    key, counter = get_key_counter(b, seed)
    return keyed(b, key, counter, b.constant(_PHILOX, "int32"))


def _require_philox(b: Builder, alg: Tensor) -> None:
    algorithm = b.integer(alg)
    b.require(
        dims.equal(algorithm, _PHILOX) | dims.equal(algorithm, _AUTOMATIC), "the algorithm must be Philox"
    )


def keyed(b: Builder, key: Tensor, counter: Tensor, alg: Tensor) -> Source:
    _require_philox(b, alg)
    key = b.with_shape(key, [1], "the key must have shape [1]")
    b.require_rank(counter, 1, what="the counter")
    b.require(counter.size >= 2, "the counter must have two elements")
    return lambda: RandomStream(key[0], counter[0], counter[1])


def sample(b: Builder, shape: Sequence[Dim], dtype: str, source: Source, sampler: Sampler) -> Tensor:
    return b.compute(shape, dtype, lambda *i: sampler(source(), maths.ravel(i, shape), dtype))


def _float_rules(stateful: str, stateless: str, sampler: Sampler) -> None:
    @rule(stateful, limits=UNSEEDED)
    def with_entropy(b: Builder, shape: Tensor, *, dtype: str, seed: int, seed2: int) -> Tensor:
        return sample(b, b.ints(shape), dtype, fresh(b), sampler)

    @rule(stateless)
    def with_seed(b: Builder, shape: Tensor, seed: Tensor, *, dtype: str) -> Tensor:
        return sample(b, b.ints(shape), dtype, seeded(b, seed), sampler)

    @rule(stateless + "V2")
    def with_key(
        b: Builder, shape: Tensor, key: Tensor, counter: Tensor, alg: Tensor, *, dtype: str
    ) -> Tensor:
        return sample(b, b.ints(shape), dtype, keyed(b, key, counter, alg), sampler)


_float_rules("RandomUniform", "StatelessRandomUniform", RandomStream.uniform)
_float_rules("RandomStandardNormal", "StatelessRandomNormal", RandomStream.normal)
_float_rules("TruncatedNormal", "StatelessTruncatedNormal", RandomStream.truncated_normal)


@rule("StatelessRandomGetKeyCounter")
def get_key_counter(b: Builder, seed: Tensor) -> tuple[Tensor, Tensor]:
    seed = b.with_shape(seed, [2], "the seed must have shape [2]")
    with b.kernel("key_counter") as k:
        key, counter = k.output([1], "uint64"), k.output([2], "uint64")
        stream = philox.from_seed(seed[0], seed[1])
        key[0], counter[0], counter[1] = stream.key, stream.low, stream.high
    return key.tensor, counter.tensor


@rule("RngReadAndSkip", any_value=True)
def read_and_skip(b: Builder, variable: Variable, alg: Tensor, delta: Tensor) -> Tensor:
    """Return a generator's counter and key, and move the counter past `delta` outputs."""
    _require_philox(b, alg)
    state = b.read(variable)
    if state.dtype != "int64":
        raise GraphError(f"a generator's state must be int64, not {state.dtype}")
    b.require_rank(state, 1, what="a generator's state")
    b.require_rank(delta, 0, what="delta")
    b.require(state.size >= 3, "a generator's state must have at least three elements")

    def advanced(i: Any) -> Any:
        low, high = philox.skip(state[0].astype("uint64"), state[1].astype("uint64"), delta[()])
        return maths.pick(i, [low, high, state[i].astype("uint64")])

    b.assign(variable, b.cast(b.compute(state.shape, "uint64", advanced), "int64"))
    return b.slice_axis(state, 0, 0, 3)


@rule("StatelessRandomUniformFullInt")
def stateless_full_int(b: Builder, shape: Tensor, seed: Tensor, *, dtype: str) -> Tensor:
    return sample(b, b.ints(shape), dtype, seeded(b, seed), _all_bits)


@rule("StatelessRandomUniformFullIntV2")
def stateless_full_int_v2(
    b: Builder, shape: Tensor, key: Tensor, counter: Tensor, alg: Tensor, *, dtype: str
) -> Tensor:
    return sample(b, b.ints(shape), dtype, keyed(b, key, counter, alg), _all_bits)


def _all_bits(stream: RandomStream, index: Any, dtype: str) -> Any:
    return stream.bits(index, dtypes.bits(dtype))


@rule("RandomUniformInt", limits=UNSEEDED)
def uniform_int(b: Builder, shape: Tensor, low: Tensor, high: Tensor, *, seed: int, seed2: int) -> Tensor:
    return _integers(b, shape, low, high, fresh(b))


@rule("StatelessRandomUniformInt")
def stateless_uniform_int(b: Builder, shape: Tensor, seed: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return _integers(b, shape, low, high, seeded(b, seed))


@rule("StatelessRandomUniformIntV2")
def stateless_uniform_int_v2(
    b: Builder, shape: Tensor, key: Tensor, counter: Tensor, alg: Tensor, low: Tensor, high: Tensor
) -> Tensor:
    return _integers(b, shape, low, high, keyed(b, key, counter, alg))


def _integers(b: Builder, shape: Tensor, low: Tensor, high: Tensor, source: Source) -> Tensor:
    sizes, width = b.ints(shape), dtypes.bits(low.dtype)
    b.require_rank(low, 0, what="minval")
    b.require_rank(high, 0, what="maxval")
    is_empty = dims.equal(dims.product(sizes), 0)
    b.require_all(
        b.map(lambda a, z: (a < z) | maths.scalar(is_empty, "bool"), low, high, dtype="bool"),
        "minval must be less than maxval",
    )

    def draw(stream: RandomStream, index: Any, dtype: str) -> Any:
        start, end = low[()].astype(f"uint{width}"), high[()].astype(f"uint{width}")
        return start + stream.bits(index, width) % (end - start)

    return sample(b, sizes, low.dtype, source, draw)


@rule("RandomShuffle", limits=UNSEEDED)
def shuffle(b: Builder, x: Tensor, *, seed: int, seed2: int) -> Tensor:
    if x.rank == 0:
        return x
    keys = sample(b, x.shape[:1], "float64", fresh(b), RandomStream.uniform)
    return indexing.take(b, x, sorting.argsort(b, keys))


@rule("StatelessShuffle")
def stateless_shuffle(b: Builder, x: Tensor, key: Tensor, counter: Tensor, alg: Tensor) -> Tensor:
    """Fisher and Yates's shuffle, from the front."""
    source = keyed(b, key, counter, alg)
    if x.rank == 0 or 0 in x.shape:
        return x
    length = x.shape[0]
    draws = sample(b, [length], "uint32", source, _all_bits)
    with b.kernel("shuffle") as k:
        order = k.output([length], "int64")
        with loop(length) as i:
            order[i] = i
        with loop(length - 1) as i:
            other = i + draws[i].astype("int64") % maths.maximum(length - i, 1)
            order[i], order[other] = order[other], order[i]
    return indexing.take(b, x, order.tensor)


@rule(
    "StatelessMultinomial",
    limits="gives the samples of TensorFlow on one thread; on more, its rows after the first vary",
)
def stateless_multinomial(
    b: Builder, logits: Tensor, num_samples: Tensor, seed: Tensor, *, output_dtype: str
) -> Tensor:
    """Inverse transform sampling. It is in float64 and sums in order, to choose as TensorFlow does."""
    shape = _samples_shape(b, logits, num_samples)
    classes = logits.shape[1]
    finite = b.map(lambda x: maths.where(maths.is_finite(x), x, -np.inf), b.widen(logits))
    peak = b.reduce("max", finite, [1])
    weights = b.compute(
        logits.shape, "float64", lambda row, i: _exp_of_negative(finite[row, i].astype("float64") - peak[row])
    )
    totals = scan(b, "sum", weights, 1)
    units = sample(b, shape, "float64", seeded(b, seed), RandomStream.uniform)

    def draw(row: Any, number: Any) -> Any:
        target = Local(units[row, number] * totals[row, classes - 1]).value
        return sorting.partition_point(classes, lambda option: totals[row, option] <= target)

    return b.compute(shape, output_dtype, draw)


def _exp_of_negative(x: Any) -> Any:
    """float64's exp for x <= 0, as a polynomial, which vectorises where libm's call does not. NaN gives 0."""
    is_normal = x > _LEAST_EXPONENT
    x = maths.where(is_normal, x, 0)
    power = maths.round_half_even(x * math.log2(math.e))
    remainder = x - power * _LOG2_HIGH - power * _LOG2_LOW
    scale = maths.reinterpret((power.astype("int32") + 1023).astype("int64") << 52, "float64")
    return maths.where(is_normal, maths.polynomial(remainder, _EXP_SERIES) * scale, 0)


def _samples_shape(b: Builder, logits: Tensor, num_samples: Tensor) -> list[Dim]:
    b.require_rank(logits, 2, what="the logits")
    b.require(logits.shape[1] > 0, "there must be at least one class")
    return [logits.shape[0], b.size(b.integer(num_samples))]


@rule("Multinomial", limits=UNSEEDED)
def multinomial(
    b: Builder, logits: Tensor, num_samples: Tensor, *, output_dtype: str, seed: int, seed2: int
) -> Tensor:
    """The class whose logit is greatest once Gumbel noise is added."""
    rows, count = _samples_shape(b, logits, num_samples)
    classes, source = logits.shape[1], fresh(b)

    def draw(row: Any, number: Any) -> Any:
        best, chosen = Local(-np.inf, "float64"), Local(classes)
        with loop(classes) as option:
            unit = source().uniform((row * count + number) * classes + option, "float64")
            logit = logits[row, option]
            score = logit - maths.log(-maths.log(maths.maximum(unit, 1e-300)))
            with when(maths.is_finite(logit) & (score > best.value)):
                best.value, chosen.value = score, option
        return chosen.value

    return b.compute([rows, count], output_dtype, draw)
