"""The examples run."""

import re

import pytest

pytest.importorskip("sklearn")

from helpers.models import DEVICE
from helpers.processes import ROOT, python

EXAMPLES = ROOT / "examples"


@pytest.mark.long
@pytest.mark.older_stack("it needs Composer")
@pytest.mark.slow
def test_digits(tmp_path):
    pytest.importorskip("composer")
    output = python(EXAMPLES / "digits.py", cwd=tmp_path)
    assert float(re.search(r"accuracy: ([\d.]+)%", output).group(1)) >= 90
    ours, stock = map(int, re.search(r"backward: (\d+) KiB, against (\d+) KiB", output).groups())
    assert ours < 0.6 * stock and "2 of 2 norms taken, 1 of them fused" in output
    assert (tmp_path / "out/digits.pt").exists()


def assert_fine_tuned(output, folder):
    before, after = map(float, re.search(r"held-out loss: ([\d.]+) -> ([\d.]+)", output).groups())
    assert after < before and "0 skipped" in output and list(folder.glob("out/*/*.safetensors"))


@pytest.mark.long
@pytest.mark.network
def test_fine_tuning_a_language_model(tmp_path):
    pytest.importorskip("transformers")
    script = ROOT / "tests/helpers/quick_bf16.py", EXAMPLES / "finetune_language.py"
    assert_fine_tuned(python(*script, "--steps", 2, cwd=tmp_path), tmp_path)


@pytest.mark.long
@pytest.mark.network
def test_fine_tuning_a_unet_on_the_compiled_kernels(tmp_path):
    pytest.importorskip("diffusers")
    machine = () if DEVICE == "cuda" else ("-m", "ptx_machine")
    script = EXAMPLES / "finetune_diffusion.py", "--backend", "triton", "--steps", 2, "--batch", 2
    paths = f"{ROOT / 'src'}:{ROOT / 'tests'}"
    # With backend="triton", an alarm of the self-check is an error.
    environment = {"TRITON_INTERPRET": "0", "NORMSURGERY_SELF_CHECK": "1", "PYTHONPATH": paths}
    output = python(*machine, *script, cwd=tmp_path, **environment)
    assert_fine_tuned(output, tmp_path)
    if machine:  # two steps through 51 norms
        assert sum(map(int, re.findall(r"'group_(?:backward|input_gradient)': (\d+)", output))) == 102
