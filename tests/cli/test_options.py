import pytest

from tvm_tf_frontend.cli.options import ModelOptions, parse_inputs, spell_names
from tvm_tf_frontend.errors import UsageError


@pytest.mark.parametrize(
    ("texts", "shape"),
    [
        (["x:[1,?,3]"], {"x": [1, None, 3]}),
        (["x:[1,2] y:[3]"], {"x": [1, 2], "y": [3]}),
        (["x:[1, 2],y:[]", " z:0:[None, n] "], {"x": [1, 2], "y": [], "z:0": [None, "n"]}),
        (["a/b:1[-1,28]"], {"a/b:1": [None, 28]}),
        (["mon entrée, là:[2]"], {"mon entrée, là": [2]}),
        (["x[0]:[2]"], {"x[0]": [2]}),
    ],
)
def test_shapes(texts, shape):
    assert ModelOptions(shape=texts).for_loading()["shape"] == shape


def test_inputs_and_outputs():
    options = ModelOptions(inputs=["x:0[-1,28,28,3],y:1, z[]", r"a\,b\[1\]"], outputs=["p,q:1", "r[2]"])
    loading = options.for_loading()
    assert loading["inputs"] == ["x:0", "y:1", "z", "a,b[1]"]
    assert loading["shape"] == {"x:0": [None, 28, 28, 3], "z": []}
    assert loading["outputs"] == ["p", "q:1", "r[2]"]


def test_a_name_can_be_spelt_whatever_it_holds():
    names = ["a,b", "c[1]", "d\\"]
    assert parse_inputs([spell_names(names)]) == [(name, None) for name in names]


@pytest.mark.parametrize(
    "text", ["", "x", "x:1,2", "x:[1,2", "[1,2]", "x:[1.5]", "x:[1 2]", "x:[-2]", "x:[1,,2]", "x:[1] x:[2]"]
)
def test_what_is_not_a_shape(text):
    with pytest.raises(UsageError):
        ModelOptions(shape=[text]).for_loading()
