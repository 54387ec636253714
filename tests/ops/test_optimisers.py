import itertools

import numpy as np
import pytest
import tensorflow as tf

import tvm_tf_frontend as ttf
from tvm_tf_frontend.tf import ops

from .harness import assert_same, case, floats, seed, table
from .test_variables import after

seed(__name__)
_names = (f"slot{number}" for number in itertools.count())

SHAPE = (3, 5)
MAIN = ["AdagradV2", "Adam", "GradientDescent", "KerasMomentum", "Momentum", "RMSProp"]
OTHERS = [
    *("AdaMax", "Adadelta", "Adagrad", "AdagradDA", "AdamWithAmsgrad", "AddSign", "CenteredRMSProp"),
    *("Ftrl", "FtrlV2", "PowerSign", "ProximalAdagrad", "ProximalGradientDescent"),
]


def operand(name, is_variable, dtype):
    if name in ("var", "grad", "delta", "m", "linear", "gradient_accumulator"):
        return floats(*SHAPE, dtype=dtype)
    if is_variable:
        return floats(*SHAPE, low=0.5, high=1, dtype=dtype) * np.array(4 if name == "ms" else 1, dtype)
    special = {"global_step": np.int64(3), "lr_power": np.array(-0.5, dtype)}
    return special.get(name, floats(low=0.2, high=0.9, dtype=dtype))


def declare(start, is_ref):
    """A variable that holds `start`, the op that fills it, and a function that reads it."""
    named = {"dtype": start.dtype, "shared_name": next(_names)}
    if is_ref:
        ref = tf.raw_ops.VariableV2(shape=SHAPE, **named)
        return ref, tf.raw_ops.Assign(ref=ref, value=start), lambda: ref * 1
    handle = tf.raw_ops.VarHandleOp(shape=start.shape, **named)
    filled = tf.raw_ops.AssignVariableOp(resource=handle, value=start)
    return handle, filled, lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=start.dtype)


def step(op, dtype="float32", *, label="", raises=False, **given):
    """One step from random operands, some of which may be `given`, as attributes may. Gives each variable."""
    arguments = ops.op_def(op).input_arg
    variables = [x.name for x in arguments if x.is_ref or x.type == tf.resource.as_datatype_enum]
    arrays = {x.name: operand(x.name, x.name in variables, dtype) for x in arguments}
    arrays |= {name: np.asarray(given.pop(name), dtype) for name in arrays if name in given}

    def build(*placeholders):
        fed = dict(zip(arrays, placeholders, strict=True))
        handles, fills, reads = zip(
            *(declare(fed[name], op.startswith("Apply")) for name in variables), strict=True
        )
        with tf.control_dependencies(fills):
            applied = getattr(tf.raw_ops, op)(**fed | dict(zip(variables, handles, strict=True)), **given)
        return [after(applied, read) for read in reads] + ([applied * 1] if tf.is_tensor(applied) else [])

    def in_float32(*placeholders):
        return [tf.cast(x, dtype) for x in build(*(tf.cast(x, tf.float32) for x in placeholders))]

    # TensorFlow rounds halves after every operation.
    reference = in_float32 if dtype in ("float16", "bfloat16") else None
    return case(op, build, *arrays.values(), label=label or dtype, raises=raises, reference=reference)


CASES = [step("ResourceApplyAdam"), step("ApplyMomentum", use_nesterov=True)]

SWEEP = [
    *(step(f"ResourceApply{name}") for name in MAIN + OTHERS),
    *(step(f"Apply{name}", "float64") for name in MAIN + OTHERS if hasattr(tf.raw_ops, f"Apply{name}")),
    *(
        step(f"ResourceApply{name}", "complex64")
        for name in (*MAIN, "Adadelta", "Adagrad", "CenteredRMSProp")
    ),
    *(step("ResourceApplyAdam", half) for half in ("float16", "bfloat16")),
    *(
        step(f"ResourceApply{name}", use_nesterov=True, label="nesterov")
        for name in ("Adam", "KerasMomentum")
    ),
    *(
        step(f"ResourceApply{name}", update_slots=False, label="fixed-slots")
        for name in ("Adagrad", "AdagradV2")
    ),
    *(
        step(f"ResourceApply{name}", multiply_linear_by_lr=True, lr_power=-0.3, label="multiplied")
        for name in ("Ftrl", "FtrlV2")
    ),
    *(
        step(f"ResourceApply{name}", l1=-1, label="negative-l1")
        for name in ("AdagradDA", "Ftrl", "ProximalGradientDescent")
    ),
    *(
        step(f"ResourceApply{name}", grad=np.resize([np.nan, np.inf, 0, 1], SHAPE), label="not-finite")
        for name in ("Adam", "AdaMax", "AdamWithAmsgrad", "Ftrl", "RMSProp")
    ),
    step("ResourceApplyGradientDescent", var=1, delta=2, label="scalar"),
    step("ResourceApplyGradientDescent", delta=floats(1, 5), raises=True),
    step("ResourceApplyMomentum", accum=floats(3, 1), raises=True),
    *(
        step("ResourceApplyProximalAdagrad", raises=True, **rate)
        for rate in ({"lr": 0}, {"l1": -1}, {"l2": -1})
    ),
]

test_op = table(CASES)
test_sweep = pytest.mark.slow(table(SWEEP))


def test_training_continues_from_call_to_call():
    weights = tf.Variable(floats(4))
    optimiser = tf.compat.v1.train.AdamOptimizer(0.1)

    @tf.function(input_signature=[tf.TensorSpec([4])])
    def train(target):
        optimiser.minimize(lambda: tf.reduce_sum((weights - target) ** 2), var_list=[weights])
        return weights.read_value()

    train(floats(4))
    model = ttf.compile(train)
    for target in floats(3, 4):
        assert_same([model(target)], [train(target).numpy()])
