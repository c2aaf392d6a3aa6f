"""Count the bytes that Inductor moves for a residual sum and a norm: fused with it, or as an opaque operator."""

from unittest import mock

import torch
from torch._inductor import compile_fx, config, metrics

from normsurgery import functional
from normsurgery.tables import Table

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def bytes_per_element(norm, dtype, backend):
    """Moved in forward + backward, and kept in between. Any backend but "auto" makes the norm opaque."""

    def block(stream, branch, weight):
        stream = stream + branch
        with torch.autocast(DEVICE, torch.bfloat16):
            return stream * 2, norm(stream, [768], weight, backend=backend)

    inputs = [
        torch.randn(s, dtype=d, device=DEVICE, requires_grad=True)
        for s, d in (((4096, 768), dtype), ((4096, 768), torch.bfloat16), (768, torch.float32))
    ]
    torch.compiler.reset()
    metrics.reset()
    # Newer Inductors count only while they log, and none counts a graph from its cache.
    with (
        mock.patch.object(compile_fx, "inductor_metrics_log", create=True),
        config.patch(force_disable_caches=True),
    ):
        outputs = torch.compile(block, fullgraph=True)(*inputs)
        kept = sum(t.nbytes for t in outputs[1].grad_fn.saved_tensors)
        torch.autograd.grad(outputs, inputs, [torch.randn_like(output) for output in outputs])
    return metrics.num_bytes_accessed / inputs[0].numel(), kept / inputs[0].numel()


if __name__ == "__main__":
    rows = [
        (
            norm.__name__,
            dtype,
            *(f"{n:.1f}" for backend in ("auto", "torch") for n in bytes_per_element(norm, dtype, backend)),
        )
        for norm in (functional.layer_norm, functional.rms_norm)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    print(Table(("norm", "residual stream", "fused: moved", "kept", "opaque: moved", "kept"), rows))
