"""A series of calls in one process, on the PTX machine. Each differs from the last, so a stale cache would show."""

import torch

import ptx_machine
from normsurgery import functional, recomputing
from normsurgery.kernel_tools.accuracy import relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
OPERANDS = ("x", "weight", "bias", "residual", "gate", "scale", "shift", "add")
LAYOUTS = ("dense", "misaligned", "sliced", "permuted")
# The first value of each is where a series starts. An operand without a dtype is absent.
CHOICES = {
    "x dtype": (FP32, BF16, FP16),
    **{f"{name} dtype": (FP32, BF16, FP16, None) for name in ("weight", "bias")},
    **{f"{name} dtype": (None, FP32, BF16, FP16) for name in OPERANDS[3:]},
    **{f"{name} layout": LAYOUTS for name in (*OPERANDS, "dy")},
    **{f"{name} is trained": (True, False) for name in OPERANDS},
    "shape": ((2, 16, 4, 16), (3, 16, 4, 16), (2, 16, 6, 16), (2, 24, 4, 24)),
    "per token": (False, True),
    "sum is read": (True, False),
    "gate_first": (False, True),
    "activation": (None, "silu"),
    "eps": (1e-5, 0.5),
    "autocast": (None, BF16, FP16),
    "save_format": ("half", "int8"),
    "recompute_output": (False, True),
}


def errors_of_series(kind, start, changes):
    """For each call: its settings, its largest error against float64 over the error allowed, and its launches."""
    settings, outcomes = {name: values[0] for name, values in CHOICES.items()} | start, []
    for change in [{}, *changes]:
        settings |= change
        with ptx_machine.executing() as runs:
            _results(kind, settings, "triton")  # a launch is kept only once its kernel has proved itself
            found = _results(kind, settings, "triton")
        exact = _results(kind, settings, "torch", torch.float64)
        is_narrow = any(value in (BF16, FP16) for value in settings.values())
        allowed = 0.04 if settings["save_format"] == "int8" else 0.015 if is_narrow else 1e-5
        errors = [relative_error(*pair) for pair in zip(found, exact, strict=True)]
        outcomes.append((change, float(torch.tensor(errors).max()) / allowed, len(runs)))
    return outcomes


def _results(kind, settings, backend, widened_to=None):
    torch.manual_seed(0)
    shape, is_grouped = settings["shape"], kind == "group_norm"
    per_sample = shape if settings["per token"] and not is_grouped else shape[:2]
    shapes = {
        "weight": shape[-1:],
        "bias": shape[-1:],
        "scale": per_sample,
        "shift": per_sample,
        "add": shape[:2],
    }
    absent = {"group_norm": ("residual", "gate"), "rms_norm": ("bias", "add"), "layer_norm": ("add",)}[kind]
    tensors = {}
    for name in OPERANDS:
        if name not in absent and (dtype := settings[f"{name} dtype"]) is not None:
            values = torch.randn(shapes.get(name, shape)).to(dtype).to(widened_to or dtype)
            tensors[name] = laid_out(values, settings[f"{name} layout"])
            tensors[name].requires_grad_(settings[f"{name} is trained"])
    keywords = {name: settings[name] for name in ("activation", "eps", "save_format")}
    keywords |= {} if is_grouped else {"gate_first": settings["gate_first"]}
    keywords |= {name: tensor for name, tensor in tensors.items() if name != "x"}
    recomputes, autocast = settings["recompute_output"] and not widened_to, settings["autocast"]
    with torch.autocast("cpu", autocast or BF16, enabled=autocast is not None), recomputing():
        result = getattr(functional, kind)(
            tensors["x"],
            2 if is_grouped else shape[-1],
            backend=backend,
            recompute_output=recomputes,
            **keywords,
        )
        y, *total = result if isinstance(result, tuple) else [result]
        reader = torch.ones((), requires_grad=True)
        read = [y * reader, *(total if settings["sum is read"] else [])]  # the product keeps y, or a rebuild
    read = [output for output in read if output.requires_grad]
    arriving = [laid_out(torch.randn(shape).bfloat16().to(r.dtype), settings["dy layout"]) for r in read]
    leaves = [tensor for tensor in tensors.values() if tensor.requires_grad]
    kept = read[0].grad_fn._saved_self
    return [y, kept, *total, *torch.autograd.grad(read, [*leaves, reader], arriving)[:-1]]


def laid_out(values, layout):
    if layout == "misaligned":
        return values.new_empty(values.numel() + 1)[1:].view_as(values).copy_(values)
    if layout == "negated":
        return (-values)._neg_view()
    if layout == "sliced":
        return torch.cat([values, values], -1)[..., : values.shape[-1]]
    if layout == "permuted" and values.dim() > 1:
        return values.movedim(1, -1).contiguous().movedim(-1, 1)
    return values
