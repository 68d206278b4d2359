"""Run independent jobs in local processes, or on a Dask cluster."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from functools import partial
from typing import TYPE_CHECKING

from fewruns.errors import FewrunsError, InputError

if TYPE_CHECKING:
    from distributed import Client

type Workers = int | str
"""A number of local processes (-1 for one per core), or the address of a Dask scheduler."""

_WATCHDOG_INTERVAL_SECONDS = 0.1


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: Workers = 1
) -> Iterator[Result]:
    """Apply a function to each item, in parallel.

    Each call is limited to one BLAS thread. If its randomness depends only on its item, such as a seed,
    the results do not depend on `workers`.

    Parameters
    ----------
    function : callable
        A function of one item. Bind shared data with `functools.partial`.
    items : iterable
        The arguments.
    workers : int or str, default 1
        A number of local processes (-1 for one per core), or the address of a Dask scheduler.

    Returns
    -------
    iterator
        ``function(item)`` for each item, in order.

    Examples
    --------
    >>> from fewruns.experiments.parallel import parallel_map
    >>> list(parallel_map(abs, [-1, 2, -3]))
    [1, 2, 3]
    """
    single_threaded_function = partial(_call_single_threaded, function)
    # The command line passes a process count as a string.
    if isinstance(workers, str) and not workers.removeprefix("-").isdecimal():
        return _map_on_cluster(single_threaded_function, list(items), workers)
    process_count = int(workers)
    if process_count < 1 and process_count != -1:
        raise InputError(f"workers={workers} must be at least 1, -1 for all cores, or a Dask address.")
    return _map_locally(single_threaded_function, items, process_count)


def _call_single_threaded[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    """Call `function` with the native thread pools limited to one thread."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        return function(item)


def _map_locally[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], process_count: int
) -> Iterator[Result]:
    """Map with a joblib process pool."""
    from joblib import Parallel, delayed

    # Without max_nbytes=None, workers would receive large arrays as read-only memory maps.
    pool = Parallel(
        process_count,
        return_as="generator",
        max_nbytes=None,
        initializer=_start_parent_watchdog,
        initargs=(os.getpid(),),
    )
    try:
        yield from pool(map(delayed(function), items))
    except BrokenExecutor as error:
        raise FewrunsError(
            f"A worker process terminated with workers={process_count}, most likely out of memory.",
            "Use fewer workers.",
        ) from error


def _start_parent_watchdog(parent_pid: int) -> None:
    """Exit this worker once its parent has died. A parent killed by a signal cannot stop its workers."""

    def exit_when_orphaned() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_WATCHDOG_INTERVAL_SECONDS)
        os._exit(1)

    # On Windows the parent's pid never changes, and may be that of a launcher.
    if os.name == "posix":
        threading.Thread(target=exit_when_orphaned, daemon=True).start()


def _map_on_cluster[Item, Result](
    function: Callable[[Item], Result], items: list[Item], address: str
) -> Iterator[Result]:
    """Map with Dask's client. joblib's Dask backend scatters data, which is lost when a worker fails."""
    with _connect_client(address) as client:
        from distributed import KilledWorker

        # As a task, the function and its data are sent once, and the scheduler can recompute them.
        function_future = client.submit(lambda: function, pure=False)
        futures = [
            client.submit(lambda function, item=item: function(item), function_future, pure=False)
            for item in items
        ]
        try:
            for future in futures:
                yield future.result()
        except KilledWorker as error:
            raise FewrunsError(
                "One job terminated every Dask worker that ran it.", "Increase the workers' memory limit."
            ) from error


def _connect_client(address: str) -> Client:
    """Connect to the Dask scheduler at `address`."""
    if ":" not in address:
        raise InputError(f'workers="{address}" must be an integer or a Dask address such as tcp://host:8786.')
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError(
            f'workers="{address}" requires Dask, which is not installed.',
            "Install fewruns with its [dask] extra.",
        ) from error
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot connect to a Dask scheduler at {address}: {error}") from error
