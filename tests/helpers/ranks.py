"""Real processes in a process group, kept alive from one test to the next."""

import contextlib
import datetime
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from unittest import mock

import torch
import torch.distributed as dist

from helpers.launches import kernels_run
from helpers.models import DEVICE


class Ranks:
    def __init__(self, size):
        # NCCL needs a GPU for each rank. Otherwise the ranks use the CPU, and so the interpreter.
        self.device = "cuda" if torch.cuda.device_count() >= size else "cpu"
        self.folder = tempfile.TemporaryDirectory()
        self.pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in range(size)]
        settings = {
            "TRITON_INTERPRET": str(int(self.device == "cpu")),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        if self.device != DEVICE:
            settings["CUDA_VISIBLE_DEVICES"] = ""
        with mock.patch.dict(os.environ, settings):
            joined = [
                pool.submit(_join, rank, size, self.folder.name) for rank, pool in enumerate(self.pools)
            ]
        for future in joined:
            future.result()

    def run(self, function, *args, **kwargs):
        """Each rank's result. With a `backend`, also asserts that the kernels ran, or did not, on some rank."""
        futures = [pool.submit(_call, function, args, kwargs) for pool in self.pools]
        for future in as_completed(futures):
            if isinstance(future.exception(), AssertionError):
                # The others would wait for that rank until they time out, in this test and in each later one.
                self.close()
                self.__init__(len(futures))
                future.result()
        ran = [future.result()[1] for future in futures]
        assert "backend" not in kwargs or any(ran) == (kwargs["backend"] == "triton")
        return [future.result()[0] for future in futures]

    def close(self):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
        self.folder.cleanup()


def _join(rank, size, folder):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
        torch.backends.cudnn.allow_tf32 = False
    backend, timeout = "nccl" if DEVICE == "cuda" else "gloo", datetime.timedelta(seconds=120)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)


def _call(function, args, kwargs):
    torch.manual_seed(0)
    with kernels_run() as launched:
        return function(*args, **kwargs), bool(launched)


@contextlib.contextmanager
def collectives():
    """The number of elements that this rank gives to each collective inside, whoever calls it."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    sizes = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if any(kind.__name__ == "DTensor" for kind in types):
                return NotImplemented  # to see what DTensor itself sends
            if "c10d" in operator.namespace and not any(
                word in operator.__name__ for word in ("wait", "wrap")
            ):
                sizes.append(max(t.numel() for t in tree_leaves(args) if isinstance(t, torch.Tensor)))
            return operator(*args, **(kwargs or {}))

    with Count():
        yield sizes
