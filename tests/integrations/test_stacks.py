"""The manual's recipes for PhysicsNeMo and nnU-Net, on the real packages."""

import os
import re
import socket

import pytest

from helpers.processes import ROOT, install, python

pytest.importorskip("timm")  # both need the current stack
pytestmark = [pytest.mark.long, pytest.mark.network, pytest.mark.slow]

# Each with what it imports beyond the current stack. nnU-Net would replace the stack's timm.
PHYSICSNEMO = """nvidia-physicsnemo==2.3.0 aiobotocore aioitertools botocore cftime donfig einops gitdb GitPython
    google-crc32c h5py jaxtyping jmespath numcodecs nvtx python-dateutil pyvers s3fs six smmap tensordict termcolor
    treelib wadler_lindig warp-lang wrapt zarr"""
NNUNET = """nnunetv2==2.8.1 acvl_utils batchgenerators batchgeneratorsv2 blosc2 connected-components-3d
    dynamic_network_architectures einops future graphviz imagecodecs ImageIO lazy-loader msgpack ndindex nibabel pandas
    python-dateutil scikit-image seaborn simpleitk six tifffile yacs"""


def paths_with(packages, folder):
    install(folder, *packages.split())
    return os.pathsep.join(map(str, (ROOT / "src", ROOT / "tests", folder)))


@pytest.fixture(scope="module")
def with_physicsnemo(tmp_path_factory):
    return paths_with(PHYSICSNEMO, tmp_path_factory.mktemp("physicsnemo"))


def recipe(package, then, folder):
    """Write a script of the page's first snippet, the one that imports the package, and one more line."""
    first, *snippets = re.findall(
        r"^```python\n(.*?)^```", (ROOT / "docs/recipes.md").read_text(), re.M | re.S
    )
    (own,) = [snippet for snippet in snippets if f"from {package}" in snippet]
    (folder / "recipe.py").write_text("\n".join([first, own, then]))
    return folder / "recipe.py"


def torchrun(ranks, script, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
    return python(*launch.split(), script, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="", **environment)


def test_song_unet(with_physicsnemo, tmp_path):
    script = recipe("physicsnemo", "from helpers.stack_scripts.song_unet import check; check(song)", tmp_path)
    assert "norms ran on the kernels" in python(script, PYTHONPATH=with_physicsnemo)


def test_a_shard_tensor_keeps_what_a_plain_shard_does(with_physicsnemo):
    script = ROOT / "tests/helpers/stack_scripts/shard_tensor.py"
    assert torchrun(2, script, PYTHONPATH=with_physicsnemo, TRITON_INTERPRET="1").count("keeps 2.") == 2


def test_the_sharded_example_has_the_losses_of_one_device(with_physicsnemo):
    assert "3 ranks agree" in torchrun(3, ROOT / "examples/sharded.py", PYTHONPATH=with_physicsnemo)


def test_nnunets_trainer_keeps_8_bits_when_it_compiles(tmp_path):
    script = recipe(
        "nnunetv2", "from helpers.stack_scripts.nnunet import check; check(nnUNetTrainerLean)", tmp_path
    )
    folders = {f"nnUNet_{name}": str(tmp_path / name) for name in ("raw", "preprocessed", "results")}
    (tmp_path / "preprocessed/Dataset001_Test/data").mkdir(parents=True)
    (tmp_path / "preprocessed/Dataset001_Test/data/case.b2nd").touch()  # its suffix picks the kind of dataset
    assert "The recipe keeps" in python(
        script, PYTHONPATH=paths_with(NNUNET, tmp_path / "packages"), **folders
    )
