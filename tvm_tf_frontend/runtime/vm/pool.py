"""Setting the size of TVM's pool of threads.

TVM keeps a pool of workers for each calling thread. Left alone it takes half of the machine's cores,
whatever the process is allowed, and pins them and the caller. A pool never grows, and dies in a fork.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from typing import Any

from ..threads import allowed_cpus, resolve
from . import libraries

# An idle worker spins for a few milliseconds, where TVM's default burns a core for a fifth of a second.
os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", "10000")

_SHARE_ALL_CORES = -3
_configure_pool = libraries.function("runtime.config_threadpool")
_pool_threads = libraries.function("runtime.NumThreads")
# tvm::runtime::threading::SetMaxConcurrency(int). Unlike the above, it does not start a pool.
_set_max_concurrency = libraries.runtime["_ZN3tvm7runtime9threading17SetMaxConcurrencyEi"]


class _Caller(threading.local):
    threads = 0  # what TVM is set to on this thread
    capacity: int | None = None  # the size of this thread's pool, once there is one
    deputy: ThreadPoolExecutor | None = None


caller = _Caller()


def call(threads: int, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Call `function` with TVM set to `threads`. Needless where `caller.threads` is that already."""
    if caller.threads == threads or _set(threads):
        return function(*arguments)
    # This thread's pool is too small or did not survive a fork. Another thread gets a new one.
    caller.deputy = caller.deputy or ThreadPoolExecutor(1, "tvm-tf")
    return caller.deputy.submit(call, threads, function, arguments).result()


def _set(threads: int) -> bool:
    if threads == 1:
        _set_max_concurrency(1)
    elif caller.capacity is not None and caller.capacity < threads:
        return False
    else:
        cpus = [str(cpu) for cpu in allowed_cpus()]
        if caller.capacity is None:
            # The first list of CPUs sizes the pool. The second lets its threads run on any of ours.
            size = max(threads, resolve(None))
            _configure_pool(_SHARE_ALL_CORES, size, list(islice(cycle(cpus), size)))
            caller.capacity = _pool_threads()
        _configure_pool(_SHARE_ALL_CORES, threads, list(islice(cycle(cpus), max(threads, len(cpus)))))
    caller.threads = 1 if threads == 1 else _pool_threads()
    return caller.threads == threads


def _forget_workers() -> None:
    caller.threads, caller.deputy = 0, None
    if caller.capacity is not None:
        caller.capacity = 0


os.register_at_fork(after_in_child=_forget_workers)
