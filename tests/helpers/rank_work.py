"""What the distributed tests run on each rank."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

from helpers.models import DEVICE, autocast, randomised, small_images, small_net
from helpers.ranks import collectives
from helpers.results import assert_same
from normsurgery import apply_low_precision_norm, recomputing, restore_torch_norms, summary
from normsurgery.distributed import sharded_group_norm
from normsurgery.kernel_tools.accuracy import errors
from normsurgery.kernel_tools.workloads import with_gradients

_meshes = {}


def mesh_of(*shape):
    if shape not in _meshes:
        _meshes[shape] = init_device_mesh(DEVICE, shape)
    return _meshes[shape]


def everyones(tensor):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, tensor.detach().cpu())
    return [part.to(DEVICE) for part in parts]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_no_errors(workload, tensors, results, save_format="half"):
    failures = [e for e in errors(workload, tensors, results, save_format) if not e.ok]
    assert not failures, failures


def plain_shards(workload, rows, mean=0.5, step=0.0, reduce=True, **options):
    """Rank r holds `rows[r]` rows, whose mean is `step` above the last rank's. Returns its collectives."""
    tensors, rank = workload.random_tensors(DEVICE, mean), dist.get_rank()
    for index, part in enumerate(tensors.x.detach().split(rows, 2)):
        part += index * step
    x, dy = (t.detach().split(rows, 2)[rank].clone() for t in (tensors.x, tensors.dy))
    local = tensors._replace(x=x.requires_grad_(), dy=dy)
    with collectives() as forward, autocast(workload.autocast), recomputing():
        settings = {"activation": workload.activation, "reduce_param_grads": reduce, **options}
        y = sharded_group_norm(x, workload.groups, tensors.weight, tensors.bias, **settings)
        consumer = y.sin()
    mean, rstd = y.grad_fn.saved_tensors[2:4]
    statistics = rstd if workload.autocast or "save_format" in options else torch.cat([mean, rstd])
    with collectives() as backward:
        rebuilt = consumer.grad_fn._saved_self
        y, dx, dw, db = with_gradients(y, local)
    assert torch.equal(rebuilt, y) and (rebuilt.data_ptr() != y.data_ptr()) == bool(
        options.get("recompute_output") and y.numel()
    )
    assert all(torch.equal(statistics, other) for other in everyones(statistics))
    # A dimension of size 1 may have any stride.
    strides = {tuple(stride for stride, size in zip(t.stride(), t.shape) if size > 1) for t in (x, y, dx)}
    assert y.dtype == workload.out_dtype and (not x.numel() or len(strides) == 1)
    if not reduce:
        dw, db = sum(everyones(dw)), sum(everyones(db))
    results = [torch.cat(everyones(y), 2), torch.cat(everyones(dx), 2), dw, db]
    assert_no_errors(workload, tensors, results, options.get("save_format", "half"))
    return forward, backward


def last_rank_differs(change):
    """Each rank's error. The group must still work afterwards."""
    arguments = {"local": torch.randn(2, 8, 3), "num_groups": 2, "weight": torch.ones(8, requires_grad=True)}
    message = None
    try:
        sharded_group_norm(
            **{**arguments, **(change if dist.get_rank() == dist.get_world_size() - 1 else {})}
        )
    except (ValueError, TypeError) as error:
        message = str(error)
    assert sharded_group_norm(**arguments).isfinite().all()
    return message


def batch_sizes_differ():
    sharded_group_norm(torch.randn(1 + dist.get_rank(), 8, 3), 2)


def second_derivative():
    x = torch.randn(2, 8, 3, device=DEVICE, requires_grad=True)
    torch.autograd.grad(sharded_group_norm(x, 2).square().sum(), x, create_graph=True)


def gradients_of_frozen_features():
    """The weight's gradient for an ordinary input, and for an equal one from inference mode."""
    x, weight = torch.randn(2, 4, 3, device=DEVICE), torch.ones(4, device=DEVICE, requires_grad=True)
    with torch.inference_mode():
        frozen = x.clone()
    losses = [sharded_group_norm(local, 2, weight).sin().sum() for local in (x, frozen)]
    return [torch.autograd.grad(loss, weight)[0].tolist() for loss in losses]


def in_subgroups(backend):
    """Two pairs of ranks, each with its own image."""
    group, pair = mesh_of(2, 2).get_group(1), dist.get_rank() // 2
    image = torch.randn(2, 1, 8, 6, device=DEVICE)[pair] + 10 * pair
    y = sharded_group_norm(image.chunk(2, 2)[dist.get_rank() % 2], 2, group=group, backend=backend)
    assert_same([y], [torch.group_norm(image, 2).chunk(2, 2)[dist.get_rank() % 2]])


def compiled_sharded_norms():
    images, norm = small_images(), apply_low_precision_norm(nn.GroupNorm(1, 3, affine=False))
    expected = torch.group_norm(images, 1).sin().chunk(2, 2)[dist.get_rank()]
    plain = torch.compile(lambda x: sharded_group_norm(x, 1).sin(), backend="aot_eager")
    assert_same([plain(images.chunk(2, 2)[dist.get_rank()])], [expected])
    distributed = torch.compile(lambda x: norm(x).sin(), backend="aot_eager")
    assert_same([distributed(distribute_tensor(images, mesh_of(2), [Shard(2)])).to_local()], [expected])


def dtensor_input(workload, mesh_shape, dims, parameters, backend):
    """`dims` is the tensor dimension that each mesh dimension shards, or None. Returns the collectives."""
    mesh, tensors = mesh_of(*mesh_shape), workload.random_tensors(DEVICE)
    placements = tuple(Replicate() if dim is None else Shard(dim) for dim in dims)
    norm = {
        "groupnorm": lambda: nn.Sequential(nn.GroupNorm(workload.groups, workload.shape[1]), nn.SiLU()),
        "layernorm": lambda: nn.Sequential(nn.LayerNorm(workload.shape[-1])),
        "rmsnorm": lambda: nn.Sequential(nn.RMSNorm(workload.shape[-1], workload.eps)),
    }[workload.kind]()
    for name, value in zip(("weight", "bias"), tensors.leaves()[1:]):
        held = [Shard(0) if parameters == "sharded" and dim == 1 else Replicate() for dim in dims]
        setattr(
            norm[0],
            name,
            nn.Parameter(
                value.detach() if parameters == "plain" else distribute_tensor(value.detach(), mesh, held)
            ),
        )
    apply_low_precision_norm(norm, backend=backend)
    x, dy = (distribute_tensor(t.detach(), mesh, placements) for t in (tensors.x, tensors.dy))
    with collectives() as forward, autocast(workload.autocast):
        y = norm(x.requires_grad_())
    with collectives() as backward:
        gradients = torch.autograd.grad(y, [x, *norm.parameters()], dy)
    assert y.placements == gradients[0].placements == placements
    assert_no_errors(workload, tensors, [whole(t) for t in (y, *gradients)])
    return forward, backward


def sequence_parallel(backend):
    stock, x = randomised(nn.Sequential(nn.LayerNorm(16))), torch.randn(2, 6, 16, device=DEVICE)
    model = parallelize_module(copy.deepcopy(stock), mesh_of(2), {"0": SequenceParallel()})
    y = apply_low_precision_norm(model, backend=backend)(x.chunk(2, 1)[dist.get_rank()])
    y.to_local().sin().sum().backward()
    stock(x).sin().sum().backward()
    assert_same(
        [whole(y), *(whole(p.grad) for p in model.parameters())],
        [stock(x), *(p.grad for p in stock.parameters())],
    )


class Pointwise(nn.Module):
    """Mixes channels only, so it needs no halo."""

    def __init__(self, sharded_over=None, **options):
        super().__init__()
        self.first, self.norm, self.last = nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8), nn.Conv2d(8, 3, 1)
        self.sharded_over, self.options = sharded_over, options

    def forward(self, x):
        if self.sharded_over is None:
            return self.last(nn.functional.silu(self.norm(self.first(x))))
        affine = self.norm.weight, self.norm.bias
        # DDP averages every gradient over all ranks, so the norm must not sum its own first.
        settings = {
            "group": self.sharded_over,
            "reduce_param_grads": False,
            "activation": "silu",
            **self.options,
        }
        return self.last(sharded_group_norm(self.first(x), 2, *affine, **settings))


def averaged(loss, model):
    """Over gloo, torch 2.7's FSDP2 sums gradients where it means to average them, with or without surgery."""
    sums = isinstance(model, FSDPModule) and DEVICE == "cpu" and torch.__version__ < "2.8"
    return loss / dist.get_world_size() if sums else loss


def train(model, x, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(steps):
        loss = (model(x) - x.sin()).square().mean()
        averaged(loss, model).backward()
        optimizer.step()
        optimizer.zero_grad()
    return [whole(p).detach() for p in model.parameters()]


def train_on_data_by_space(wrapper, backend):
    mesh, images = mesh_of(2, 2), small_images()
    single = randomised(Pointwise())
    sharded = Pointwise(mesh.get_group(1), backend=backend).to(DEVICE)
    sharded.load_state_dict(single.state_dict())
    sharded = (
        nn.parallel.DistributedDataParallel(sharded)
        if wrapper == "ddp"
        else fully_shard(sharded, mesh=mesh_of(4))
    )
    data, space = mesh.get_coordinate()
    assert_same(train(sharded, images.chunk(2)[data].chunk(2, 2)[space]), train(single, images))


def train_dtensors_on_data_by_space(backend):
    single = randomised(nn.Sequential(nn.GroupNorm(1, 3), nn.SiLU(), nn.GroupNorm(3, 3)))
    sharded = apply_low_precision_norm(copy.deepcopy(single), backend=backend)
    assert_same(
        train(sharded, distribute_tensor(small_images(), mesh_of(2, 2), [Shard(0), Shard(2)])),
        train(single, small_images()),
    )


def wrap(model, wrapper):
    if wrapper == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    # A norm in a unit of its own has its weights freed before the next layer's backward.
    for unit in (model[0], model[1], model[2], model):
        fully_shard(unit, mesh=mesh_of(2))
    return model


def data_parallel(wrapper, surgery_first, **options):
    layers, images = list(small_net()), small_images()
    single = nn.Sequential(nn.Sequential(*layers[:5]), layers[5], nn.Sequential(*layers[6:]))
    model = copy.deepcopy(single)
    if surgery_first:
        model = wrap(apply_low_precision_norm(model, **options), wrapper)
    else:
        model = apply_low_precision_norm(wrap(model, wrapper), **options)
    assert summary(model).counts == {"fused": 1, "taken": 2}
    for _ in range(2):
        single(images).square().mean().backward()
        averaged(model(images.chunk(2)[dist.get_rank()]).square().mean(), model).backward()
    assert_same([whole(p.grad) for p in model.parameters()], [p.grad for p in single.parameters()])
    assert summary(restore_torch_norms(model)).counts == {"skipped": 3}
    assert_same([model(images)], [single(images)])
    assert wrapper == "ddp" or isinstance(model[1], FSDPModule)


def fsdp1_as_composer_wraps(**options):
    """Composer itself wraps only on a GPU: the Algorithm at INIT, then FSDP1 with the original parameters."""
    from composer import Event, Logger, State
    from composer.devices import DeviceCPU
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    from normsurgery import LowPrecisionNorm

    single, images = small_net(), small_images()
    state = State(copy.deepcopy(single), 0, "run", DeviceCPU())
    LowPrecisionNorm(**options).apply(Event.INIT, state, Logger(state))
    device = images.device
    model = FullyShardedDataParallel(
        state.model, auto_wrap_policy=ModuleWrapPolicy([nn.LayerNorm]), device_id=device, use_orig_params=True
    )
    single(images).square().mean().backward()
    model(images.chunk(2)[dist.get_rank()]).square().mean().backward()
    with FullyShardedDataParallel.summon_full_params(model, with_grads=True):
        assert_same([p.grad for p in model.parameters()], [p.grad for p in single.parameters()])


def equal_blocks_under_fsdp2(surgery_first, **options):
    """How many graphs twelve of them compile to."""
    torch.compiler.reset()
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph)
        return graph.forward

    blocks = nn.ModuleList(
        randomised(nn.Sequential(nn.GroupNorm(1, 3), nn.SiLU(), nn.Conv2d(3, 3, 1))) for _ in range(12)
    )
    norms = nn.ModuleList(randomised(nn.LayerNorm(6)) for _ in range(12))
    model = nn.ModuleList([blocks, norms])
    expected = [block(small_images()) for block in blocks]
    apply_low_precision_norm(model, enabled=surgery_first, **options)
    for unit in (*blocks, *norms):
        fully_shard(unit, mesh=mesh_of(2))
    if not surgery_first:
        apply_low_precision_norm(model, **options)
    assert len({type(unit) for unit in (*blocks, *norms)}) == 2
    for block in blocks:
        block.compile(backend=keep)
    assert_same([block(small_images()) for block in blocks], expected)
    return ["'silu'" in graph.code for graph in graphs]


def composer_after_wrapping(event, wrapper, **options):
    """Composer wraps the model before its load events."""
    from composer import Event, Logger, State
    from composer.devices import DeviceCPU
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    from normsurgery import LowPrecisionNorm
    from stored_models import Gain

    single, images = randomised(nn.Sequential(small_net(), Gain(5), nn.Linear(5, 5), Gain(5))), small_images()
    model = copy.deepcopy(single)
    if wrapper == "fsdp2":
        wrap(model, wrapper)
    else:
        policy = ModuleWrapPolicy([nn.Sequential, nn.LayerNorm])
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=images.device, use_orig_params=wrapper == "original"
        )
    state = State(model, 0, "run", DeviceCPU())
    algorithm = LowPrecisionNorm(apply_at=event, **options)
    assert algorithm.match(Event(event), state)
    algorithm.apply(Event(event), state, Logger(state))
    assert summary(model).counts == {"fused": 1, "taken": 4}, summary(model)
    for each, batch in ((single, images), (model, images.chunk(2)[dist.get_rank()])):
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        averaged(each(batch).square().mean(), each).backward()
        optimizer.step()
    assert_same([model(images)], [single(images)])
