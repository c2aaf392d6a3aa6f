"""A parent of norms keeps its class, and behaves as it did for all the code around it."""

import copy
import functools
import gc
import inspect
import pickle
import threading
import weakref
from types import MethodType, SimpleNamespace

import pytest
import torch
from torch import nn

from helpers.launches import fused_in_kernels
from helpers.models import DEVICE, randomised, small_images, small_net, step
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm, restore_torch_norms, summary
from normsurgery.tools.memory import live_bytes


def swapped(model, **options):
    return apply_low_precision_norm(copy.deepcopy(model), backend="triton", **options)


def pair():
    return randomised(nn.Sequential(nn.GroupNorm(1, 3), nn.SiLU(), nn.Conv2d(3, 3, 1)))


def resnet():
    block = pytest.importorskip("diffusers.models.resnet").ResnetBlock2D
    return randomised(block(in_channels=3, temb_channels=None, groups=1))


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    cls = pytest.importorskip("diffusers").UNet2DModel
    return randomised(cls(block_out_channels=[8], layers_per_block=1, norm_num_groups=2, **blocks))


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 8, "num_attention_heads": 2}
    return randomised(transformers.LlamaModel(transformers.LlamaConfig(vocab_size=16, **sizes)))


PARENTS = [(pair, ()), (resnet, (None,))]
each_parent = pytest.mark.parametrize(("build", "more"), PARENTS)


@pytest.mark.parametrize("build", [small_net, unet, llama])
def test_only_norms_change_their_class(build):
    model = build()
    before = {name: type(module) for name, module in model.named_modules()}
    apply_low_precision_norm(model, recompute_output=True)
    changed = {name for name, module in model.named_modules() if type(module) is not before[name]}
    assert changed == {entry.name for entry in summary(model)}


@each_parent
def test_the_forward_looks_like_the_stock_one(build, more):
    stock = build()
    model = swapped(stock, recompute_output=True)
    assert "forward" in vars(model) and model.forward.__self__ is model
    wrapped = [functools.wraps(each.forward)(lambda *args: None) for each in (model, stock)]
    for look in (inspect.signature, inspect.getsource, inspect.getdoc):
        assert look(model.forward) == look(stock.forward) and look(wrapped[0]) == look(wrapped[1])
    assert inspect.getfullargspec(model.forward)[:6] == inspect.getfullargspec(stock.forward)[:6]
    assert type(model.forward) is MethodType and weakref.WeakMethod(model.forward)() == model.forward
    assert set(inspect.signature(stock.forward).parameters) - {"args", "kwargs"} < set(
        model.forward.__code__.co_varnames
    )
    assert pickle.loads(pickle.dumps(type(model))) is type(stock)


class OwnMachinery(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.lock = nn.LayerNorm(4), threading.Lock()

    def __reduce_ex__(self, protocol):
        return OwnMachinery, ()

    def train(self, mode=True):
        return super(self.__class__, self).train(mode)

    def forward(self, x):
        return self.norm(x)


def test_a_parents_own_machinery():
    model = apply_low_precision_norm(OwnMachinery(), recompute_output=True)
    assert not model.eval().norm.training
    assert type(copy.deepcopy(model).norm) is nn.LayerNorm


def replicate(module):
    """As DataParallel does it, which needs several GPUs."""
    replica = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        replica._modules[name] = child and replicate(child)
    for name, parameter in module._parameters.items():
        setattr(replica, name, parameter if parameter is None else parameter.clone())
    return replica


def shallow(module):
    twin = copy.copy(module)
    twin._modules = copy.deepcopy(module._modules)
    return twin


@pytest.mark.both_stacks("Dynamo 2.7 traces less")
@each_parent
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
        replicate,
        shallow,
        lambda m: replicate(shallow(m)),
    ],
    ids=["deep copy", "pickle", "replica", "shallow copy", "replica of a copy"],
)
def test_copies_stay_fused_and_use_their_own_weights(build, more, duplicate):
    stock = build()
    model = swapped(stock, recompute_output=True)
    twin = duplicate(model)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert set(fused_in_kernels(twin, small_images(), *more)) == {"silu"}
    assert_same([twin(small_images(), *more)], [stock(small_images(), *more)])


@each_parent
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
@pytest.mark.parametrize("restored", [True, False])
def test_del_frees_the_model_at_the_next_collection_or_at_once_if_restored(build, more, duplicate, restored):
    model = duplicate(apply_low_precision_norm(build(), recompute_output=True))
    step(model, small_images(), *more)
    references = [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    gc.collect()
    gc.disable()
    try:
        if restored:
            restore_torch_norms(model)
        del model
        if not restored:
            gc.collect()
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


def test_a_forward_that_is_held_alone_still_works():
    stock = resnet()
    model = swapped(stock)
    model.output_scale_factor = stock.output_scale_factor = 3.0
    forward = model.forward
    del model
    assert fused_in_kernels(forward, small_images(), None) == ["silu", "silu"]
    assert_same([forward(small_images(), None)], [stock(small_images(), None)])


@pytest.mark.both_stacks("Dynamo 2.7 traces less")
@each_parent
@pytest.mark.parametrize("how", [torch.compile, lambda block, **settings: block.compile(**settings) or block])
def test_equal_blocks_compile_to_one_graph(build, more, how, kernels):
    torch.compiler.reset()
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for stock in [build() for _ in range(12)]:
        block = how(swapped(stock), backend=keep, fullgraph=True)
        assert_same([block(small_images(), *more)], [stock(small_images(), *more)])
    assert len(graphs) == 1 and "'silu'" in graphs[0].code


def by_accelerate(module):
    hooks = pytest.importorskip("accelerate.hooks")

    class Twice(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    hooks.add_hook_to_module(module, Twice())
    return lambda: hooks.remove_hook_from_module(module)


def by_diffusers(module):
    hooks = pytest.importorskip("diffusers.hooks")

    class Twice(hooks.ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    registry = hooks.HookRegistry.check_if_exists_or_initialize(module)
    registry.register_hook(Twice(), "twice")
    return lambda: registry.remove_hook("twice")


def by_hand(module):
    old = module.forward
    module.forward = lambda *args: 2 * old(*args)
    return lambda: setattr(module, "forward", old)


@each_parent
@pytest.mark.parametrize("wrap", [by_accelerate, by_diffusers, by_hand])
@pytest.mark.parametrize("surgery_first", [True, False])
def test_wrappers_before_and_after_surgery(build, more, wrap, surgery_first):
    stock, inputs = build(), (small_images(), *more)
    model, expected = copy.deepcopy(stock), stock(*inputs)
    operate = functools.partial(apply_low_precision_norm, model, backend="triton", recompute_output=True)

    def check(factor, activation):
        assert_same([model(*inputs)], [factor * expected])
        assert set(fused_in_kernels(model, *inputs)) == ({activation} if activation else set())
        assert set(summary(model).counts) == {{"silu": "fused", "none": "taken", None: "skipped"}[activation]}

    if surgery_first:
        operate()
    unwrap, wrapper = wrap(model), model.forward
    if not surgery_first:
        operate()
    for _ in range(2):
        check(2, "silu" if surgery_first else "none")
        kept = live_bytes(lambda: model(*inputs))[1]
        operate(recompute_output=False)
        assert kept < live_bytes(lambda: model(*inputs))[1]
        restore_torch_norms(model)
        check(2, None)
        assert model.forward is wrapper
        operate()
    unwrap()
    operate()
    check(1, "silu")


@pytest.mark.parametrize("wrap", [by_accelerate, by_diffusers, by_hand])
def test_a_wrapped_norm_still_runs_on_the_kernels(wrap):
    model = swapped(pair())
    wrap(model[0])
    assert fused_in_kernels(model, small_images()) == ["none"]
    assert summary(model)[0][3:] == ("taken", "not fused: it has hooks or is wrapped")


def test_a_parent_whose_forward_is_replaced_afterwards():
    model = swapped(pair())
    model.forward = replacement = lambda x: model[1](model[0](x))
    assert fused_in_kernels(model, small_images()) == ["none"]
    assert "replaced on the instance, by test_parents" in summary(model)[0].reason
    assert restore_torch_norms(model).forward is replacement


def test_accelerator_prepare_keeps_fusion_and_the_summary():
    accelerate = pytest.importorskip("accelerate")
    model = swapped(unet())
    launched, before = fused_in_kernels(model, small_images(), 1), summary(model)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=DEVICE == "cpu")
        model = accelerator.prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert summary(model) == before and before["conv_norm_out"].status == "fused"
    assert fused_in_kernels(model, small_images(), 1) == launched


@pytest.mark.parametrize("surgery_first", [True, False])
def test_peft(surgery_first, backend):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        settings = {
            "target_modules": ["q_proj", "up_proj"],
            "modules_to_save": ["norm"],
            "init_lora_weights": False,
        }
        return peft.get_peft_model(model, peft.LoraConfig(**settings))

    stock, tokens = llama(), torch.arange(6, device=DEVICE)[None]
    operate = functools.partial(apply_low_precision_norm, backend=backend, recompute_output=True)
    model = (
        adapted(operate(copy.deepcopy(stock))) if surgery_first else operate(adapted(copy.deepcopy(stock)))
    )
    assert set(summary(model).counts) == {"taken", "fused"}
    assert_same(step(model, tokens), step(adapted(stock), tokens))


@pytest.mark.parametrize("surgery_first", [True, False])
@pytest.mark.filterwarnings("ignore:No norm in")
def test_liger_replaces_the_norms_and_the_summary_says_so(surgery_first):
    patch = pytest.importorskip("liger_kernel.transformers.monkey_patch")._patch_rms_norm_module
    model = apply_low_precision_norm(llama(), enabled=surgery_first)
    patch(model.norm)
    ligers = model.norm.forward
    if not surgery_first:
        apply_low_precision_norm(model)
    assert summary(model)["norm"][3:] == (
        "skipped",
        "its forward was replaced on the instance, by liger_kernel",
    )
    assert summary(model).counts == {"taken": 8, "fused": 8, "skipped": 1}
    assert restore_torch_norms(model).norm.forward is ligers


def test_accelerates_fsdp_policy_finds_every_block_after_partial_surgery():
    prepare = pytest.importorskip("accelerate.utils.fsdp_utils").fsdp2_prepare_auto_wrap_policy
    from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

    model = apply_low_precision_norm(llama(), include="layers.[01]", recompute_output=True)
    plugin = SimpleNamespace(
        auto_wrap_policy=transformer_auto_wrap_policy, transformer_cls_names_to_wrap=None
    )
    assert sum(map(prepare(plugin, model), model.modules())) == 8


def test_diffusers_block_cache_knows_the_blocks():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_layers": 2, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    stock = diffusers.FluxTransformer2DModel(
        1, 4, joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8), **sizes
    ).to(DEVICE)
    shapes = (1, 4, 4), (1, 3, 8), (1, 8), (1,), (4, 3), (3, 3)
    inputs, found = [torch.rand(shape, device=DEVICE) for shape in shapes], []
    for model in (apply_low_precision_norm(copy.deepcopy(stock), recompute_output=True), stock):
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.2))
        with model.cache_context("test"):
            found.append([model(*inputs).sample for _ in range(2)])
    assert_same(*found)
