"""What a model accepts, and what it says of the rest."""

import ml_dtypes
import numpy as np
import pytest
import tvm
from numpy.testing import assert_array_equal
from tvm import relax

import tvm_tf_frontend as ttf
from tvm_tf_frontend.runtime import arrays
from tvm_tf_frontend.runtime.interface import TensorSpec

from .support import identity, module, vector

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.array([[10], [20]], np.float32)


@pytest.fixture(scope="module")
def model():
    inputs = [
        TensorSpec("left", "float32", ("batch", 3), aliases=("serving_default_left:0",)),
        TensorSpec("scope/right:0", "float32", ("batch", 1)),
    ]
    outputs = [TensorSpec(name, "float32", ("batch", 3)) for name in ("sum", "difference:0")]
    return ttf.build(module(lambda bb, a, b: [bb.emit(a + b), bb.emit(a - b)], inputs, outputs))


@pytest.mark.parametrize("left", ["left", "left:0", "serving_default_left", "serving_default_left:0"])
@pytest.mark.parametrize("right", ["scope/right", "scope/right:0"])
def test_any_spelling_in_any_order(model, left, right):
    for feeds in ({left: A, right: B}, {right: B, left: A}):
        results = model.run(feeds)
        assert list(results) == ["sum", "difference:0"]
        assert_array_equal(results["difference:0"], A - B)


def test_call_by_position_or_keyword(model):
    for total, difference in (model(A, B), model(A, **{"scope/right": B})):
        assert_array_equal(total, A + B)
        assert_array_equal(difference, A - B)


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"lfet": A, "scope/right": B}, r"no input called 'lfet'. Did you mean 'left'\?"),
        ({"left:1": A, "scope/right": B}, "no input called 'left:1'"),
        ({"left": A}, r"No value was passed for 'scope/right:0'.*'left' float32\[batch, 3\]"),
        ({"left": A, "left:0": A, "scope/right": B}, "'left' was passed twice"),
        ({"left": A[0], "scope/right": B}, "rank 1, not 2"),
        ({"left": A[:, :2], "scope/right": B}, "dim 1 is 2, not 3"),
        ({"left": A, "scope/right": B[:1]}, "'batch' is 2 in 'left'"),
        ({"left": A.astype(np.float64), "scope/right": B}, r"must be float32\[batch, 3\], but is float64"),
        ({"left": A.astype(np.int32), "scope/right": B}, "but is int32"),
        ({"left": list(A.astype(np.float64)), "scope/right": B}, "but is float64"),
        ({"left": [[1, 2, 3], [4]], "scope/right": B}, "is no array"),
        ({"left": None, "scope/right": B}, "holds a Python NoneType"),
        ({"left": "text", "scope/right": B}, "holds a Python str"),
        ([A, B], "takes a dict"),
    ],
)
def test_bad_feeds_are_named_and_do_no_harm(model, feeds, message):
    model(A, B)
    with pytest.raises(ttf.UsageError, match=message):
        model.run(feeds)
    assert_array_equal(model(A, B)[0], A + B)


def test_too_many_positions(model):
    with pytest.raises(ttf.UsageError, match="3 inputs were passed"):
        model(A, B, B)


def unaligned(array):
    memory = arrays.aligned_bytes(array.nbytes + 1)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: a.astype(">f4"),
        lambda a: a.astype(int).tolist(),
        unaligned,
        tvm.runtime.tensor,
        OnlyDLPack,
    ],
)
def test_arrays_in_any_form(model, form):
    # Twice, since a repeated shape takes a shorter path.
    for scale in (1, 2):
        assert_array_equal(model(form(A * scale), B)[0], A * scale + B)


def test_sizes_may_change_and_be_zero(model):
    for rows in (2, 0, 700, 1, 700):
        a, b = np.random.default_rng(rows).random((2, rows, 3), np.float32)
        assert_array_equal(model(a, b[:, :1])[0], a + b[:, :1], strict=True)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "complex64", "complex128"]
)
@pytest.mark.parametrize("shape", [(), (None, 2)])
def test_dtypes_come_back_as_they_went(dtype, shape):
    model = identity(dtype, shape)
    for size in (3, 0):
        x = np.arange(2 * size).reshape(size, 2) if shape else np.array(size)
        x = (x * (1 - 2j) if "complex" in dtype else x).astype(dtype)
        result = model(x)
        assert isinstance(result, np.ndarray)
        assert_array_equal(result, x, strict=True)


def test_bfloat16_through_dlpack():
    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    assert_array_equal(identity("bfloat16", (2,))(tvm.runtime.tensor(x)), x, strict=True)


def test_python_numbers_convert_where_tensorflow_converts_them():
    integer, real, truth = (identity(dtype, ()) for dtype in ("int8", "float32", "bool"))
    assert_array_equal(integer(-128), np.int8(-128), strict=True)
    assert_array_equal(real(3), np.float32(3), strict=True)
    assert_array_equal(real(0.1), np.float32(0.1), strict=True)
    assert truth(True)
    for model, value in [(integer, 1.0), (integer, 128), (integer, 2**80), (real, 1j), (truth, 1)]:
        with pytest.raises(ttf.UsageError, match="must be"):
            model(value)
    with pytest.raises(ttf.UsageError, match="is float64"):
        real(np.float64(0.1))


def test_an_empty_list_has_any_dtype():
    assert identity("int32", (None,))([]).dtype == np.int32


def test_no_inputs():
    mod = module(lambda bb: [bb.emit(relax.op.ones([2], "float32"))], [], [vector("y", 2)])
    model = ttf.build(mod)
    assert model.run()["y"].tolist() == model.run({})["y"].tolist() == model().tolist() == [1, 1]
