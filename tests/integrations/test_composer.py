"""`LowPrecisionNorm` under a real Trainer."""

import logging
import textwrap

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

pytest.importorskip("composer")

import composer.algorithms
import hydra.utils
import onnxruntime
from composer import Event, Trainer
from composer.callbacks import ExportForInferenceCallback
from composer.core import Precision
from composer.distributed.shared_utils import add_fsdp_oom_hooks
from composer.loggers import InMemoryLogger
from composer.models import ComposerClassifier
from composer.utils import export_for_inference
from omegaconf import OmegaConf

from helpers import composer_work
from helpers.models import DEVICE, autocast, small_images, small_net
from helpers.processes import WITHOUT_NORMSURGERY, python
from helpers.results import assert_identical, assert_same
from normsurgery import LowPrecisionNorm, NormSurgeryWarning, OptionError, summary
from normsurgery.backends.on_triton.launch import recording

pytestmark = pytest.mark.older_stack("it needs Composer")

ALL_TAKEN = {"fused": 1, "taken": 2}


class Classifier(ComposerClassifier):
    def forward(self, batch):
        with autocast():  # Composer refuses amp_bf16 on a CPU
            return self.module(batch[0]).float()


def trainer(algorithms, duration="2ep", mixed=True, net=small_net, **settings):
    torch.manual_seed(0)
    model = (Classifier if mixed else ComposerClassifier)(net(), num_classes=5)
    return Trainer(
        model=model,
        algorithms=algorithms,
        train_dataloader=DataLoader(TensorDataset(small_images(8).cpu(), torch.arange(8) % 5), 4),
        optimizers=torch.optim.AdamW(model.parameters(), 0.01),
        schedulers=composer.optim.ConstantScheduler(t_max="9ep"),
        max_duration=duration,
        precision="fp32",
        progress_bar=False,
        seed=0,
        **settings,
    )


def weights(finished):
    return list(finished.state.model.parameters())


def test_fit_trains_the_norms_and_logs_the_surgery(backend, caplog):
    logger = InMemoryLogger()
    with caplog.at_level(logging.INFO, "normsurgery"):
        run = trainer([LowPrecisionNorm(backend=backend)], "4ep", loggers=logger)
    assert summary(run.state.model).counts == ALL_TAKEN
    before = [w.clone() for w in weights(run)]
    run.fit()
    losses = [value for _, value in logger.data["loss/train/total"]]
    assert sum(losses[-2:]) < sum(losses[:2]) and not any(map(torch.equal, before, weights(run)))
    assert caplog.text.count("3 of 3 norms taken") == 1
    assert [logger.hyperparameters[f"LowPrecisionNorm/{n}"] for n in ("taken", "fused", "skipped")] == [
        3,
        1,
        0,
    ]


@pytest.mark.parametrize("options", [{}, {"recompute_output": True, "save_format": "int8"}], ids=str)
def test_the_hooks_of_automatic_microbatching_cost_no_memory(options, ranks):
    hooked, plain = (ranks(2).run(composer_work.kept_bytes, on, **options) for on in (True, False))
    assert hooked == pytest.approx(plain, rel=0.001)


@pytest.mark.parametrize("unit", [0, 1])
def test_the_ranks_still_learn_that_one_has_run_out_of_memory(unit, ranks):
    assert ranks(2).run(composer_work.error_after_the_other_runs_out, unit) == [
        "out of memory here",
        "CUDA out of memory encountered on a different rank",
    ]


def test_hooks_that_the_trainer_adds_again_are_moved_again():
    run = trainer([LowPrecisionNorm()], "1ba")
    for _ in range(2):
        handles = run.state.automicrobatch_fsdp_hook_handles = add_fsdp_oom_hooks(
            run.state.model, run.state.device
        )
        assert summary(run.state.model).counts["fused"] == 0
        run.fit(duration="1ba")
        assert handles and summary(run.state.model).counts == ALL_TAKEN


@pytest.mark.parametrize("event", [Event.BEFORE_LOAD, "after_load"])
def test_apply_at_the_load_events(event):
    seen = []

    class Watch(composer.Callback):
        def run_event(self, now, state, logger):
            if now in (Event.INIT, Event.BEFORE_LOAD, Event.AFTER_LOAD):
                seen.append(summary(state.model).counts == ALL_TAKEN)

    trainer([LowPrecisionNorm(apply_at=event)], callbacks=Watch())
    assert seen == [False, event == Event.BEFORE_LOAD, True]


@pytest.mark.parametrize(("listed", "kept"), [(False, "half"), (True, "int8")])
def test_weights_alone_do_not_pass_on_8_bit_storage(listed, kept, tmp_path):
    options = {"save_format": "int8", "recompute_output": True}
    trainer([LowPrecisionNorm(**options)], "1ep", save_folder=str(tmp_path), save_filename="a.pt").fit()
    job = trainer(
        [LowPrecisionNorm(**options)] * listed, load_path=str(tmp_path / "a.pt"), load_weights_only=True
    )
    norm, (algorithm,) = job.state.model.module[1], job.state.algorithms
    assert norm.low_precision.save_format == kept and norm.low_precision.recompute_output
    assert ("int8" in repr(algorithm)) == listed


@pytest.mark.parametrize("is_first", [True, False])
def test_beside_channels_last(is_first, kernels):
    def net():
        layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 5, 4), nn.Flatten()
        return nn.Sequential(*layers)

    ours = [composer.algorithms.ChannelsLast(), LowPrecisionNorm(backend="triton")][:: 1 if is_first else -1]
    runs = [
        trainer(algorithms, "1ba", False, net) for algorithms in (ours, [composer.algorithms.ChannelsLast()])
    ]
    with recording() as launches:
        for run in runs:
            run.fit()
    outputs = [launch.operands["y_ptr"] for launch in launches if "y_ptr" in launch.operands]
    assert outputs and all(y.is_contiguous(memory_format=torch.channels_last) for y in outputs)
    assert summary(runs[0].state.model).counts == {"fused": 1}
    assert_same(*map(weights, runs), 1e-4)


def test_bad_arguments_are_refused_at_once():
    for arguments in ({"apply_at": Event.BATCH_END}, {"group_norm": True}):
        with pytest.raises(OptionError):
            LowPrecisionNorm(**arguments)


@pytest.mark.each_value_once
@pytest.mark.parametrize("listed", [True, False])
def test_resume_is_bit_exact(listed, backend, tmp_path):
    options = {"backend": backend, "exclude": ["*.7"], "save_format": "int8"}
    whole = trainer([LowPrecisionNorm(**options)], save_folder=str(tmp_path), save_filename="{epoch}.pt")
    whole.fit()
    resumed = trainer([LowPrecisionNorm(**options)] * listed, load_path=str(tmp_path / "1.pt"))
    assert resumed.state.timestamp.epoch == 1
    resumed.fit()
    assert_identical(weights(resumed), weights(whole))


class ThreeReaders(nn.Module):
    """Their gradients are added up in 16 bits."""

    def __init__(self):
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(108), nn.ModuleList(nn.Linear(108, 5) for _ in range(3))

    def forward(self, x):
        h = self.norm(x.flatten(1))
        return self.heads[0](h) + self.heads[1](h) + self.heads[2](h)


@pytest.mark.parametrize("apply_at", ["init", "after_load"])
def test_a_run_with_16_bit_outputs_resumes_bit_for_bit(apply_at, tmp_path):
    def run(**settings):
        finished = trainer([LowPrecisionNorm(apply_at=apply_at)], net=ThreeReaders, **settings)
        finished.fit()
        assert summary(finished.state.model)[0].output == "16 bits"
        return weights(finished)

    whole = run(save_folder=str(tmp_path), save_filename="{epoch}.pt")
    assert_identical(run(load_path=str(tmp_path / "1.pt")), whole)


@pytest.mark.long
def test_resume_where_normsurgery_is_absent(tmp_path):
    """Weights and optimizer come back exactly, and training goes on as with the stock norms anywhere else."""
    trainer([LowPrecisionNorm()], "1ep", save_folder=str(tmp_path), save_filename="1.pt").fit()
    expected = trainer(
        [], mixed=False, load_path=str(tmp_path / "1.pt"), load_exclude_algorithms=["LowPrecisionNorm"]
    )
    expected.fit()
    torch.save(
        (small_net(), expected.state.train_dataloader.dataset, weights(expected)), tmp_path / "rest.pt"
    )
    script = """
        import composer, torch
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
        net, data, expected = torch.load("rest.pt", weights_only=False)
        run = composer.Trainer(
            model=composer.models.ComposerClassifier(net, 5), train_dataloader=torch.utils.data.DataLoader(data, 4),
            optimizers=torch.optim.AdamW(net.parameters(), 0.01),
            schedulers=composer.optim.ConstantScheduler(t_max="9ep"),
            max_duration="2ep", precision="fp32", load_path="1.pt",
        )
        run.fit()
        print("identical:", all(map(torch.equal, net.parameters(), expected)))
    """
    assert "identical: True" in python("-c", WITHOUT_NORMSURGERY + textwrap.dedent(script), cwd=tmp_path)


@pytest.mark.each_value_once
@pytest.mark.parametrize("from_checkpoint", [True, False])
def test_composers_own_algorithms_do_not_undo_ours(from_checkpoint, backend, tmp_path, monkeypatch):
    for kind in ("groupnorm", "layernorm"):  # they act only under AMP, which Composer has on a GPU alone
        module = getattr(getattr(composer.algorithms, f"low_precision_{kind}"), f"low_precision_{kind}")
        apply = getattr(module, f"apply_low_precision_{kind}")
        monkeypatch.setattr(
            module,
            apply.__name__,
            lambda apply=apply, **given: apply(**{**given, "precision": Precision.AMP_BF16}),
        )
    theirs = [composer.algorithms.LowPrecisionGroupNorm(), composer.algorithms.LowPrecisionLayerNorm()]
    first = trainer(theirs, "1ep", mixed=False, save_folder=str(tmp_path), save_filename="1.pt")
    first.fit()
    assert type(first.state.model.module[1]).__name__ == "LPGroupNorm"

    with pytest.warns(NormSurgeryWarning, match="replaced 2 norms.*load_exclude_algorithms"):
        run = trainer(
            [LowPrecisionNorm(backend=backend), *theirs * (not from_checkpoint)],
            load_path=str(tmp_path / "1.pt"),
        )
    assert summary(run.state.model).counts == ALL_TAKEN
    assert_identical(weights(run), weights(first))
    run.fit()
    assert not any(map(torch.equal, weights(run), weights(first)))
    assert "aten::group_norm" in str(torch.jit.script(run.state.model.module).inlined_graph)


def test_hydra_builds_it():
    config = OmegaConf.create(
        {"_target_": "normsurgery.LowPrecisionNorm", "attribute": "module", "exclude": ["7"]}
    )
    algorithm = hydra.utils.instantiate(config)
    assert repr(algorithm) == "LowPrecisionNorm(attribute='module', exclude=['7'])"
    assert summary(trainer([algorithm]).state.model).counts == {"fused": 1, "taken": 1, "skipped": 1}


@pytest.mark.long
def test_compile_config(backend):
    torch.compiler.reset()
    eager, compiled = (
        trainer([LowPrecisionNorm(backend=backend)], **settings)
        for settings in ({}, {"compile_config": {"fullgraph": True, "backend": "aot_eager"}})
    )
    frames = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    eager.fit()
    compiled.fit()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > frames
    assert_identical(weights(compiled), weights(eager))


def test_the_three_export_routes(tmp_path, kernels):
    paths, batch = (
        [str(tmp_path / f"{route}.pt") for route in ("callback", "method", "function")],
        (small_images(), torch.zeros(4)),
    )
    run = trainer(
        [LowPrecisionNorm(backend="triton")],
        "1ba",
        mixed=False,
        callbacks=ExportForInferenceCallback("torchscript", paths[0]),
    )
    run.fit()
    net = run.state.model.module
    run.export_for_inference("torchscript", paths[1])
    export_for_inference(net, "torchscript", paths[2])
    kernels.clear()
    torch.save(([t.cpu() for t in batch], net(batch[0]).cpu()), tmp_path / "expected.pt")
    assert kernels == ["group_forward", "row_forward", "row_forward"]
    script = """
        import torch
        batch, expected = torch.load("expected.pt")
        for route in ("callback", "method", "function"):
            model = torch.jit.load(f"{route}.pt", "cpu")
            torch.testing.assert_close(model(batch[0] if route == "function" else batch), expected)
            print(all(f"aten::{kind}_norm" in str(model.inlined_graph) for kind in ("group", "layer", "rms")))
    """
    assert (
        python("-W", "ignore", "-c", WITHOUT_NORMSURGERY + textwrap.dedent(script), cwd=tmp_path).split()
        == ["True"] * 3
    )


def test_export_to_onnx(tmp_path):
    run = trainer([LowPrecisionNorm()], net=lambda: small_net()[:7])
    net, path = run.state.model.module, str(tmp_path / "model.onnx")
    export_for_inference(net, "onnx", path, sample_input=(small_images(), {}), onnx_opset_version=17)
    session = onnxruntime.InferenceSession(path)
    (found,) = session.run(None, {session.get_inputs()[0].name: small_images().cpu().numpy()})
    assert_same([torch.tensor(found, device=DEVICE)], [net(small_images())])
