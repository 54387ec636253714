"""The kernel for fused attention: see attention.cuh."""

from dataclasses import replace

from ...symbolic import algebra as ix
from ...symbolic.algebra import Expr, Index
from ..cpu.attention import Attention, key_axis, term_axis
from ..ir import graph, nests, scalar
from ..passes import fuse
from . import operands
from .maps import Work
from .operands import Operand, parameters
from .routine import THREADS
from .syntax import type_of
from .values import Arguments, Values, index_type

_SIDE = 64


def generate(node: Attention, work: Work) -> Arguments:
    *outer, rows, columns = node.shape
    batch, m, n, k, term = map(ix.fresh_axis, (ix.product(outer), rows, columns, node.length, node.depth))
    place = nests.at(node.shape, [*nests.unflatten(batch, outer), m, n])
    place |= {key_axis(node.length): k, term_axis(node.depth): term}

    def element(slot: int, address: Index) -> Expr:
        return scalar.load(graph.storage(node.inputs[slot]), [address], node.inputs[slot].dtype)

    def placed(body: Expr) -> Expr:
        named = scalar.replace_loads(body, lambda load: element(load.data, load.args[0]))
        return scalar.as_value(scalar.substitute(named, place))

    first_key, first_value = (scalar.substitute(x, place) for x in (node.first_key, node.first_value))
    tiled = {
        "keys": Operand(element(0, first_key + k * node.depth + term), batch, k, term, node.depth),
        "queries": Operand(placed(node.query), batch, m, term, 1),
        "values": Operand(element(1, first_value + k * columns + n), batch, n, k, columns),
    }
    score, factor, is_kept = map(placed, (node.score, node.factor, node.is_kept))
    body, address = (scalar.substitute(value, place) for value in (work.body, work.address))
    work = replace(work, body=scalar.as_value(body), address=address)
    arguments = Arguments(
        [*(x.element for x in tiled.values()), score, factor, is_kept, work.body], work.output
    )
    sizes = [ix.extent(axis) for axis in (batch, m, n, k)]
    counts = [*map(arguments.count, sizes)]
    blocks = f"{counts[0]} * ceil_div({counts[1]}, {_SIDE}) * ceil_div({counts[2]}, {_SIDE})"
    with arguments.routine.kernel(blocks, THREADS) as code:
        for name, operand in tiled.items():
            operands.declare(name, operand, arguments, code)
        values, pair = Values(arguments, code), parameters({batch: "batch", m: "m", k: "k"})
        values.known.update({batch: "batch", m: "m", n: "n", k: "k", fuse.result("float32"): "x"})
        with values.block(f"const auto score = [&]({pair}, float x) -> float", ";"):
            code.line(f"return {values(score)};")
        with values.block(f"const auto weigh = [&]({pair}, float x)", ";"):
            code.line(f"return Weight{{x * {values(factor)}, {values(is_kept)}}};")
        with values.block(
            f"const auto store = [&]({parameters({batch: 'batch', m: 'm', n: 'n'})}, float x)", ";"
        ):
            values.store(work.address, work.offset, work.body)
        index = type_of(index_type(ix.product(sizes[:3]), *sizes))
        extents = f"Extents<{index}, {index}>{{{', '.join(counts)}}}, {node.depth}"
        code.line(f"attention({extents}, keys, queries, values, score, weigh, store);")
    return arguments
