"""Processes that run jobs side by side: a model this small keeps one core busy, and not a whole GPU."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, as_completed
from contextlib import contextmanager

import torch
from tqdm import tqdm


def start_worker() -> None:
    torch.set_num_threads(1)
    torch._dynamo.config.recompile_limit = 32  # each length of sequence is compiled for training and for sampling


@contextmanager
def worker_pool(workers: int) -> Iterator[Executor]:
    """On a fault or a signal the workers are killed, as they would otherwise start the jobs in their queue."""
    # glibc then keeps the workers' freed memory, and does not fault it in again at every step.
    os.environ.update(MALLOC_MMAP_MAX_="0", MALLOC_TRIM_THRESHOLD_=str(2**33))

    def kill_workers() -> None:
        for worker in multiprocessing.active_children():
            worker.kill()

    def stop(*_: object) -> None:
        kill_workers()
        sys.exit("Stopped. The same command resumes.")

    handlers = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start_worker)
        yield pool
        pool.shutdown()
    finally:
        kill_workers()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def wait_for(what: str, jobs: list[Future[None]]) -> None:
    for job in tqdm(as_completed(jobs), what, len(jobs), disable=not jobs):
        job.result()
