"""The dense training ops. Each is a step: from one element of each operand to the variables' new elements."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ..emit import Builder, Tensor, exact, maths
from ..emit.kernel import kept
from ..emit.maths import Complex, where
from ..emit.values import Variable
from .lib import complex_maths
from .lib.complex_maths import sign
from .registry import rule

# Its parameters are the op's operands in order, with the gradient named `grad`, and then its attributes.
Step = Callable[..., list[Any]]
Check = Callable[[Builder, dict[str, Tensor]], None]


def _optimiser(name: str, *, has_ref_form: bool = True, check: Check | None = None) -> Callable[[Step], Step]:
    """Register a step as `ResourceApply<name>`, and as TF1's `Apply<name>`, which returns the variable."""

    def register(step: Step) -> Step:
        @rule(f"ResourceApply{name}", any_value=True)
        def on_resource(b: Builder, *operands: Any, **attributes: Any) -> list[Tensor]:
            _apply(b, step, operands, attributes, check)
            return []

        def on_ref(b: Builder, *operands: Any, **attributes: Any) -> Variable:
            on_resource(b, *operands, **attributes)
            return operands[0]

        if has_ref_form:
            rule(f"Apply{name}", any_value=True)(on_ref)
        return step

    return register


def _apply(
    b: Builder, step: Step, operands: Sequence[Any], attributes: dict[str, Any], check: Check | None
) -> None:
    names = inspect.getfullargspec(step)
    variables = [x for x in operands if isinstance(x, Variable)]
    shape = b.read(variables[0]).shape
    tensors = {}
    for name, operand in zip(names.args, operands, strict=True):
        if isinstance(operand, Variable):
            b.require(
                operand.dtype == attributes["T"], f"{name} holds {operand.dtype}, not {attributes['T']}"
            )
            tensors[name] = b.with_shape(b.read(operand), shape, f"{name} must have the variable's shape")
        elif name == "grad":
            tensors[name] = b.with_shape(operand, shape, "the gradient must have the variable's shape")
        else:
            tensors[name] = b.with_shape(operand, [], f"{name} must be a scalar")
    if check:
        check(b, tensors)
    options = {name: attributes[name] for name in names.kwonlyargs}

    def new_element(position: int, *elements: Any) -> Any:
        return step(*elements, **options)[position]

    for position, variable in enumerate(variables):
        b.assign(variable, b.map(partial(new_element, position), *tensors.values()))


def _sqrt(x: Any) -> Any:
    # The complex root reuses its operand so often that, inlined, Adadelta takes half a minute to compile.
    return kept(complex_maths.sqrt(kept(x))) if isinstance(x, Complex) else maths.sqrt(x)


def _averaged(average: Any, value: Any, decay: Any) -> Any:
    """The next value of an exponential moving average."""
    return average + (value - average) * (1 - decay)


def _blended(average: Any, value: Any, decay: Any) -> Any:
    """As `_averaged`, for the ops that weigh both terms. An infinite average then stays one."""
    return average * decay + value * (1 - decay)


def _soft_threshold(x: Any, l1: Any, scale: Any) -> Any:
    return where(l1 > 0, sign(x) * maths.maximum(maths.absolute(x) - l1 * scale, 0), x)


@_optimiser("GradientDescent")
def _gradient_descent(var: Any, alpha: Any, grad: Any) -> list[Any]:
    return [var - grad * alpha]


@_optimiser("ProximalGradientDescent")
def _proximal_gradient_descent(var: Any, alpha: Any, l1: Any, l2: Any, grad: Any) -> list[Any]:
    return [_soft_threshold(var - grad * alpha, l1, alpha) / (1 + l2 * alpha)]


@_optimiser("Momentum")
def _momentum(var: Any, accum: Any, lr: Any, grad: Any, momentum: Any, *, use_nesterov: bool) -> list[Any]:
    accum = accum * momentum + grad
    return [var - (grad * lr + accum * momentum * lr if use_nesterov else accum * lr), accum]


@_optimiser("KerasMomentum", has_ref_form=False)
def _keras_momentum(
    var: Any, accum: Any, lr: Any, grad: Any, momentum: Any, *, use_nesterov: bool
) -> list[Any]:
    accum = accum * momentum - grad * lr
    return [var + (accum * momentum - grad * lr if use_nesterov else accum), accum]


@_optimiser("Adagrad")
def _adagrad(var: Any, accum: Any, lr: Any, grad: Any, *, update_slots: bool) -> list[Any]:
    return _adagrad_v2(var, accum, lr, 0, grad, update_slots=update_slots)


@_optimiser("AdagradV2")
def _adagrad_v2(var: Any, accum: Any, lr: Any, epsilon: Any, grad: Any, *, update_slots: bool) -> list[Any]:
    accum = accum + grad * grad if update_slots else accum
    return [var - grad * lr / (_sqrt(accum) + epsilon), accum]


def _check_proximal_rates(b: Builder, operands: dict[str, Tensor]) -> None:
    rates = (operands[name] for name in ("lr", "l1", "l2"))
    are_valid = b.map(lambda lr, l1, l2: (lr > 0) & (l1 >= 0) & (l2 >= 0), *rates, dtype="bool")
    b.require_all(are_valid, "lr must be positive, and l1 and l2 must not be negative")


@_optimiser("ProximalAdagrad", check=_check_proximal_rates)
def _proximal_adagrad(var: Any, accum: Any, lr: Any, l1: Any, l2: Any, grad: Any) -> list[Any]:
    accum = accum + grad * grad
    return [*_proximal_gradient_descent(var, lr / _sqrt(accum), l1, l2, grad), accum]


@_optimiser("AdagradDA")
def _adagrad_dual_averaging(
    var: Any, total: Any, squares: Any, grad: Any, lr: Any, l1: Any, l2: Any, global_step: Any
) -> list[Any]:
    total, squares, steps = total + grad, squares + grad * grad, global_step.astype("float32")
    return [-lr * _soft_threshold(total, l1, steps) / (l2 * (steps * lr) + _sqrt(squares)), total, squares]


@_optimiser("Adadelta")
def _adadelta(
    var: Any, accum: Any, accum_update: Any, lr: Any, rho: Any, epsilon: Any, grad: Any
) -> list[Any]:
    accum = _blended(accum, grad * grad, rho)
    update = _sqrt(accum_update + epsilon) / _sqrt(accum + epsilon) * grad
    return [var - update * lr, accum, _blended(accum_update, update * update, rho)]


@_optimiser("RMSProp")
def _rms_prop(
    var: Any, ms: Any, mom: Any, lr: Any, rho: Any, momentum: Any, epsilon: Any, grad: Any
) -> list[Any]:
    ms = _averaged(ms, grad * grad, rho)
    mom = mom * momentum + grad * lr / _sqrt(ms + epsilon)
    return [var - mom, ms, mom]


@_optimiser("CenteredRMSProp")
def _centered_rms_prop(
    var: Any, mg: Any, ms: Any, mom: Any, lr: Any, rho: Any, momentum: Any, epsilon: Any, grad: Any
) -> list[Any]:
    mg, ms = _averaged(mg, grad, rho), _averaged(ms, grad * grad, rho)
    mom = mom * momentum + grad * lr / _sqrt(ms - mg * mg + epsilon)
    return [var - mom, mg, ms, mom]


def _unbiased_rate(lr: Any, beta1_power: Any, beta2_power: Any) -> Any:
    return lr * _sqrt(1 - beta2_power) / (1 - beta1_power)


@_optimiser("Adam")
def _adam(
    var: Any,
    m: Any,
    v: Any,
    beta1_power: Any,
    beta2_power: Any,
    lr: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    grad: Any,
    *,
    use_nesterov: bool,
) -> list[Any]:
    m, v = _averaged(m, grad, beta1), _averaged(v, grad * grad, beta2)
    direction = _blended(m, grad, beta1) if use_nesterov else m
    return [var - direction * _unbiased_rate(lr, beta1_power, beta2_power) / (_sqrt(v) + epsilon), m, v]


@_optimiser("AdamWithAmsgrad", has_ref_form=False)
def _amsgrad(
    var: Any,
    m: Any,
    v: Any,
    vhat: Any,
    beta1_power: Any,
    beta2_power: Any,
    lr: Any,
    beta1: Any,
    beta2: Any,
    epsilon: Any,
    grad: Any,
) -> list[Any]:
    m, v = _averaged(m, grad, beta1), _averaged(v, grad * grad, beta2)
    vhat = exact.greater(vhat, v)
    return [var - m * _unbiased_rate(lr, beta1_power, beta2_power) / (_sqrt(vhat) + epsilon), m, v, vhat]


@_optimiser("AdaMax")
def _adamax(
    var: Any, m: Any, v: Any, beta1_power: Any, lr: Any, beta1: Any, beta2: Any, epsilon: Any, grad: Any
) -> list[Any]:
    m, v = _averaged(m, grad, beta1), exact.greater(beta2 * v, maths.absolute(grad))
    return [var - lr / (1 - beta1_power) * (m / (v + epsilon)), m, v]


@_optimiser("AddSign")
def _add_sign(var: Any, m: Any, lr: Any, alpha: Any, sign_decay: Any, beta: Any, grad: Any) -> list[Any]:
    m = _blended(m, grad, beta)
    return [var - lr * (alpha + sign_decay * sign(grad) * sign(m)) * grad, m]


@_optimiser("PowerSign")
def _power_sign(var: Any, m: Any, lr: Any, logbase: Any, sign_decay: Any, beta: Any, grad: Any) -> list[Any]:
    m = _blended(m, grad, beta)
    return [var - lr * maths.exp(logbase * sign_decay * sign(grad) * sign(m)) * grad, m]


@_optimiser("Ftrl")
def _ftrl(
    var: Any,
    accum: Any,
    linear: Any,
    grad: Any,
    lr: Any,
    l1: Any,
    l2: Any,
    lr_power: Any,
    *,
    multiply_linear_by_lr: bool,
) -> list[Any]:
    operands = var, accum, linear, grad, lr, l1, l2, None, lr_power
    return _ftrl_v2(*operands, multiply_linear_by_lr=multiply_linear_by_lr)


@_optimiser("FtrlV2")
def _ftrl_v2(
    var: Any,
    accum: Any,
    linear: Any,
    grad: Any,
    lr: Any,
    l1: Any,
    l2: Any,
    l2_shrinkage: Any,
    lr_power: Any,
    *,
    multiply_linear_by_lr: bool,
) -> list[Any]:
    def inverse_rate(squares: Any) -> Any:
        return where(lr_power == -0.5, maths.sqrt(squares), maths.call("pow", squares, -lr_power))

    factor, divisor = (lr, 1) if multiply_linear_by_lr else (1, lr)
    shrunk = grad if l2_shrinkage is None else grad + 2 * l2_shrinkage * var
    before, accum = inverse_rate(accum), accum + grad * grad
    after = inverse_rate(accum)
    linear = linear + (shrunk * factor - (after - before) / divisor * var)
    minimiser = (l1 * factor * sign(linear) - linear) / (after / divisor + 2 * l2 * factor)
    return [where(maths.absolute(linear) > l1 * factor, minimiser, 0), accum, linear]
