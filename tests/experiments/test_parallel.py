import logging
import os
import signal
import socket
from functools import partial

import numpy as np
import pytest

from fewruns.errors import FewrunsError, InputError
from fewruns.experiments.parallel import parallel_map

DATA = np.random.default_rng(0).normal(size=(400, 400))


@pytest.fixture
def seeded_job():
    """A seeded computation on shared data. It is local so that workers need not import this file."""

    def compute_norm(data, seed):
        return float(np.linalg.norm(data @ data @ np.random.default_rng(seed).normal(size=len(data))))

    return partial(compute_norm, DATA)


@pytest.fixture(scope="module")
def scheduler_address():
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.CRITICAL,
    ) as cluster:
        yield cluster.scheduler_address


@pytest.mark.parametrize("workers", [1, "2"])
def test_parallel_map_local_workers_matches_serial_loop(seeded_job, workers):
    assert list(parallel_map(seeded_job, range(8), workers)) == [seeded_job(seed) for seed in range(8)]


def test_parallel_map_killed_cluster_worker_matches_serial_loop(scheduler_address, seeded_job, tmp_path):
    pid_file = tmp_path / "killed.pid"

    def run_job_or_kill_worker(seed):
        if seed == 5 and not pid_file.exists():
            pid_file.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return seeded_job(seed), os.getpid()

    values, worker_pids = zip(
        *parallel_map(run_job_or_kill_worker, range(12), scheduler_address), strict=True
    )
    assert list(values) == [seeded_job(seed) for seed in range(12)]
    assert worker_pids[5] != int(pid_file.read_text())
    assert os.getpid() not in worker_pids


def test_parallel_map_error_on_cluster_propagates_unchanged(scheduler_address):
    def raise_input_error(item):
        raise InputError(f"no {item}")

    with pytest.raises(InputError, match=r"no \('a', 1\)"):
        list(parallel_map(raise_input_error, [("a", 1)], scheduler_address))


def test_parallel_map_terminated_local_worker_raises_fewruns_error():
    with pytest.raises(FewrunsError, match="out of memory"):
        list(parallel_map(lambda _: os._exit(1), range(2), workers=2))


@pytest.mark.parametrize("workers", [0, -2, "many"])
def test_parallel_map_invalid_workers_raises_input_error(workers):
    with pytest.raises(InputError, match="workers"):
        list(parallel_map(abs, [1], workers))


def test_parallel_map_unreachable_scheduler_raises_with_address():
    dask = pytest.importorskip("dask")
    with socket.socket() as bound_socket, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(InputError, match=address):
            list(parallel_map(abs, [1], address))
