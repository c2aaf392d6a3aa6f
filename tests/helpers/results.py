"""Running a workload, and comparing results."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from helpers.models import DEVICE
from normsurgery.kernel_tools.accuracy import errors, relative_error
from normsurgery.kernel_tools.bench import norms
from normsurgery.kernel_tools.workloads import with_gradients


def run(workload, tensors, **options):
    return with_gradients(workload.ours(tensors, **options), tensors)


def assert_accurate(workload, tensors=None, **options):
    """Values against float64, and the dtype of each. Returns y and the gradients."""
    tensors = tensors or workload.random_tensors(DEVICE)
    results = run(workload, tensors, **options)
    assert [r.dtype for r in results] == [workload.out_dtype, *(leaf.dtype for leaf in tensors.leaves())]
    assert not [e for e in errors(workload, tensors, results, options.get("save_format", "half")) if not e.ok]
    return results


def peak_bytes(function):
    """The most that the tensors which `function` allocates hold at once."""
    sizes, totals = {}, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not operator.is_view:
                sizes[StorageWeakRef(result.untyped_storage())] = result.untyped_storage().nbytes()
            totals.append(sum(size for storage, size in sizes.items() if not storage.expired()))
            return result

    with Watch():
        function()
    return max(totals)


def assert_same(found, expected, tolerance=2e-5):
    """Outputs, and all gradients taken together, by relative L2 error."""
    assert [t.shape for t in found] == [t.shape for t in expected]
    assert relative_error(found[0], expected[0]) <= tolerance
    if len(found) > 1:
        assert relative_error(flat(found[1:]), flat(expected[1:])) <= tolerance


def assert_identical(found, expected):
    assert len(found) == len(expected) and all(map(torch.equal, found, expected))


def flat(tensors):
    return torch.cat([t.float().flatten() for t in tensors])


def small_production_workloads():
    """One of each kind that `bench` and `tune` run on a GPU, at a size that the interpreter can run."""
    small = {}
    for workload in norms.workloads("cuda", quick=False):
        shape = [min(size, 4) for size in workload.shape]
        shape[-1], shape[1 if workload.by_channel else -1] = 8, 32
        small[workload.but(shape=tuple(shape), groups=min(workload.groups, 4))] = None
    return list(small)
