"""Exported graphs hold stock operators only, and the live model stays fast."""

import copy
import textwrap

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from helpers.launches import kernels_run
from helpers.models import DEVICE, randomised, small_images, small_net
from helpers.processes import WITHOUT_NORMSURGERY, python
from helpers.results import assert_same
from normsurgery import NormSpec, apply_low_precision_norm, register_norm, summary


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        y = nn.functional.layer_norm(
            x.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias, self.eps
        )
        return y.permute(0, 3, 1, 2)


register_norm(ChannelsFirst, lambda m: NormSpec("layernorm", m.eps, m.weight, m.bias, channels_first=True))


def fused_and_adapted():
    return nn.Sequential(ChannelsFirst(3), small_net()[:7])


def from_timm():
    layers = pytest.importorskip("timm.layers")
    return nn.Sequential(
        nn.Conv2d(3, 6, 1), layers.GroupNormAct(6, 2), layers.LayerNorm2d(6), layers.RmsNorm(6)
    )


class FromDiffusers(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = pytest.importorskip("diffusers.models.resnet").ResnetBlock2D(
            in_channels=3, temb_channels=None, groups=1
        )
        self.norm = pytest.importorskip("transformers.models.gemma.modeling_gemma").GemmaRMSNorm(6)

    def forward(self, x):
        return self.norm(self.block(x, None))


EXPORTERS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": torch.jit.trace,
    "export": lambda model, x: torch.export.export(model, (x,), strict=False).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
}
MODELS = [small_net, fused_and_adapted, from_timm, FromDiffusers]


def operators(exported):
    if isinstance(exported, torch.jit.ScriptModule):
        return {node.kind() for node in exported.inlined_graph.nodes()}
    return {
        f"{getattr(n.target, '__module__', '')}.{n.target}"
        for n in exported.graph.nodes
        if n.op == "call_function"
    }


@pytest.mark.long_if("FromDiffusers|from_timm")
@pytest.mark.both_stacks("each torch exports in its own way")
@pytest.mark.parametrize("route", EXPORTERS)
@pytest.mark.parametrize("build", MODELS)
def test_only_stock_operators(build, route, kernels):
    stock, x = randomised(build()).eval(), small_images()
    if build is FromDiffusers and route == "script":
        pytest.skip("diffusers' blocks cannot be scripted, with or without surgery")
    model = apply_low_precision_norm(copy.deepcopy(stock), backend="triton", recompute_output=True)
    before = summary(model)
    assert before.counts["fused"] and not before.counts["skipped"]
    exported = EXPORTERS[route](model, x)
    with kernels_run() as launched:
        assert_same([exported(x + 1)], [stock(x + 1)])
    found = operators(exported)
    assert not launched and not [name for name in found if "normsurgery" in name or "PythonOp" in name]
    assert route == "make_fx" or any("group_norm" in name for name in found)
    model(x)  # the first step also checks each rebuild
    kernels.clear()
    model(x)
    assert len(kernels) == len(before) and summary(model) == before


@pytest.mark.parametrize("route", ["script", "trace", "export"])
def test_each_norm_keeps_its_eps(route):
    stock = randomised(nn.Sequential(nn.GroupNorm(1, 3, 0.5), nn.LayerNorm(6, 0.3), nn.RMSNorm(6, 0.2)))
    exported = EXPORTERS[route](apply_low_precision_norm(copy.deepcopy(stock)), small_images())
    assert_same([exported(small_images())], [stock(small_images())])


def test_files_load_and_agree_without_normsurgery(tmp_path):
    model, x = (
        apply_low_precision_norm(randomised(nn.Sequential(ChannelsFirst(3), small_net()))),
        small_images(),
    )
    torch.jit.script(model).save(tmp_path / "script.pt")
    torch.jit.trace(model, x).save(tmp_path / "trace.pt")
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "export.pt2")
    torch.save((x, model(x)), tmp_path / "expected.pt")
    script = """
        import torch
        torch.backends.cudnn.allow_tf32 = False
        x, expected = torch.load("expected.pt")
        exported = torch.export.load("export.pt2").module()
        for model in (torch.jit.load("script.pt"), torch.jit.load("trace.pt"), exported):
            torch.testing.assert_close(model(x), expected)
            print("agrees")
    """
    assert python("-c", WITHOUT_NORMSURGERY + textwrap.dedent(script), cwd=tmp_path).count("agrees") == 3


@pytest.mark.slow
@pytest.mark.each_value_once
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("build", MODELS[1:])
def test_onnx_runs_in_onnxruntime(build, dynamo, tmp_path):
    onnx, onnxruntime = map(pytest.importorskip, ("onnx", "onnxruntime"))
    if dynamo:
        pytest.importorskip("onnxscript")
    elif build is from_timm:
        build = lambda: from_timm()[:3]  # noqa: E731  # this exporter has no rms_norm, with or without surgery
    model, path = apply_low_precision_norm(randomised(build()).eval()), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (small_images(),), path, dynamo=dynamo, opset_version=18, input_names=["x"])
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": small_images().cpu().numpy() + 1})
    assert_same([torch.tensor(found, device=DEVICE)], [model(small_images() + 1)])
