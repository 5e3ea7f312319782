"""Threaded passes respect the BLAS thread limit and restore it."""

import pytest
from helpers import simulate_arrays
from subprocess_scripts import run_script
from threadpoolctl import threadpool_info, threadpool_limits

import pplglm as pg
from pplglm.design import threads


@pytest.mark.parametrize("limit", [1, 2])
def test_thread_limit_is_respected_and_restored(limit, monkeypatch):
    pool_sizes, executor_class = [], threads.ThreadPoolExecutor
    monkeypatch.setattr(
        threads, "ThreadPoolExecutor", lambda n: pool_sizes.append(n) or executor_class(n)
    )
    threads._get_thread_pool.cache_clear()
    X, y, _ = simulate_arrays(100_000, 10)
    with threadpool_limits(limit):
        before = threadpool_info()
        pg.linear(X, y)
        with pytest.raises(pg.CollinearityError):
            pg.linear(X[:, [0, 0]], y)
        assert threadpool_info() == before
    assert max(pool_sizes) <= limit


def test_concurrent_fits_restore_blas_thread_limit():
    run_script("""
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info, threadpool_limits
def get_limits():
    return {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}
before = get_limits()
with ThreadPoolExecutor(2) as pool:
    assert len(set(pool.map(fit_slope, range(4)))) == 1
    assert get_limits() == before
    with threadpool_limits(1):
        assert get_limits() == {1}
assert get_limits() == before
""")


def test_each_worker_lowers_thread_local_blas_limit():
    run_script("""
import threading
from contextlib import contextmanager
from pplglm.design import threads
class Library(threading.local):
    num_threads = 2
class Controller:
    lib_controllers = [library := Library()]
    @contextmanager
    def limit(self, limits):
        before, self.library.num_threads = self.library.num_threads, limits
        yield
        self.library.num_threads = before
threads._get_blas_controller = Controller
def get_limit(_):
    return [(threading.get_ident(), Controller.library.num_threads)]
thread_ids, limits = zip(*threads.map_reduce(get_limit, range(2)))
assert len(set(thread_ids)) == 2 and limits == (1, 1)
assert Controller.library.num_threads == 2
""")
