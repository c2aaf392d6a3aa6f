"""Hard inputs that are large. Each function checks one backend, in whichever process it is called."""

import torch

from helpers.models import DEVICE
from helpers.results import assert_accurate
from normsurgery.kernel_tools.accuracy import reference, relative_error
from normsurgery.kernel_tools.workloads import Workload


def long_sums_of_16_bit_values(backend):
    workload = Workload("layernorm", (32768, 128))
    tensors = workload.random_tensors(DEVICE)
    tensors.x.requires_grad_(False)
    _, dw, db = assert_accurate(workload, tensors, backend=backend)
    _, right_dw, right_db = reference(workload, tensors, torch.float64)
    assert max(relative_error(dw, right_dw), relative_error(db, right_db)) < 2e-6


def more_than_65535_rows(backend):
    assert_accurate(Workload("layernorm", (66_000, 4), dtype=torch.float16), backend=backend)


def wide_rows(backend):
    for kind in ("layernorm", "rmsnorm"):
        for width in (12_288, 65_537):
            assert_accurate(Workload(kind, (2, width)), backend=backend)
