"""YAML as people write and save it."""

import pytest

pytest.importorskip("charset_normalizer")

from helpers.models import small_net
from normsurgery import NormSurgeryWarning, RecipeError, apply_low_precision_norm, load_recipe, summary

CONFIG = """\
# Größe: a whole training config
run_name: ${oc.env:RUN}
betas: !!python/tuple [0.9, 0.95]
algorithms:
  gradient_clipping: {clipping_type: norm}
  low_precision_norm:
    groupnorm: true
    layernorm: false
    exclude: ["*7"]
"""
OPTIONS = {"groupnorm": True, "layernorm": False, "exclude": ["*7"]}


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "train.yaml").write_bytes(text.encode(encoding))
        return load_recipe(tmp_path / "train.yaml")

    return load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(load, encoding, newline):
    assert load(CONFIG.replace("\n", newline), encoding) == OPTIONS


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *(("false", spelling) for spelling in ("no", "off", '"False"', "NO", "'off'")),
        *(("groupnorm", spelling) for spelling in ("group_norm", "GroupNorm", "group-norm")),
        ('["*7"]', '"*7"'),
        (": ", ":\N{NO-BREAK SPACE}"),
        ("low_precision_norm", "LowPrecisionNorm"),
        ("low_precision_norm:", "fast_norms:\n    _target_: normsurgery.LowPrecisionNorm"),
    ],
)
def test_spellings(load, old, new):
    assert load(CONFIG.replace(old, new)) == OPTIONS


def only(*kinds, **others):
    switches = {kind: kind in kinds for kind in ("groupnorm", "layernorm", "rmsnorm")}
    return switches | {"output_dtype": "autocast"} | others


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "layernorm: off\nsave_format: INT8\nscale_rounding: none",
            {"layernorm": False, "save_format": "int8", "scale_rounding": "none"},
        ),
        ("algorithms:\n  low_precision_norm:\n", {}),
        ("algorithms: {low_precision_norm: {}}", {}),
        ("algorithms: [low_precision_norm]", {}),
        ("algorithms:\n- blurpool\n- low_precision_norm: {rmsnorm: no}", {"rmsnorm": False}),
        ("algorithms:\n- {_target_: normsurgery.LowPrecisionNorm, attribute: unet}", {"attribute": "unet"}),
        ("low_precision_norm: {include: null}", {"include": None}),
        ("algorithms: {low_precision_norm: false}", {"enabled": False}),
        (
            "parameters:\n  algorithms: {low_precision_norm: {apply_at: Event.AFTER_LOAD}}",
            {"apply_at": "after_load"},
        ),
        (
            "a: &a {rmsnorm: no, backend: torch}\nalgorithms: {low_precision_norm: {<<: *a, rmsnorm: yes}}",
            {"rmsnorm": True, "backend": "torch"},
        ),
        ("algorithms: {low_precision_layernorm: {}}", only("layernorm")),
        (
            "algorithms:\n  low_precision_groupnorm: {attribute: unet, precision: amp_fp16}\n"
            "  low_precision_layernorm: {attribute: unet}",
            only("groupnorm", "layernorm", attribute="unet"),
        ),
        ("algorithms:\n  lp: {_target_: composer.algorithms.LowPrecisionGroupNorm}", only("groupnorm")),
    ],
)
def test_forms(load, text, expected):
    assert load(text) == expected


def test_our_entry_decides_over_composers(load):
    with pytest.warns(NormSurgeryWarning, match="low_precision_layernorm can be removed"):
        assert load(CONFIG + "  low_precision_layernorm: {}") == OPTIONS


def test_the_toggle(load):
    for enabled, skipped in (("true", 0), ("false", 3)):
        options = load(f"algorithms:\n  low_precision_norm:\n    enabled: {enabled}\n    apply_at: init")
        assert summary(apply_low_precision_norm(small_net(), **options)).counts["skipped"] == skipped


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CONFIG.replace("layernorm", "layernrom"),
            "line 8: unknown option 'layernrom'. Did you mean 'layernorm'",
        ),
        (CONFIG + "    group_norm: no", "line 10: `group_norm` repeats the option `groupnorm`"),
        (CONFIG + "  low_precision_norm: {}", "`low_precision_norm` is repeated"),
        (CONFIG + "algorithms: {}", "`algorithms` is repeated. Merge it with the one on line 4"),
        (CONFIG.replace("false", "maybe"), "layernorm must be true or false, not 'maybe'"),
        (CONFIG.replace('["*7"]', "7"), "`exclude` takes module names"),
        (CONFIG.replace('["*7"]', "{a: b}"), "`exclude` cannot be a mapping"),
        (CONFIG.replace('["*7"]', "*.norm"), "in quotes"),
        (CONFIG.replace('"*7"', '"${names}"'), "interpolation"),
        (CONFIG.replace("low_precision", "low_precison"), "Did you mean 'low_precision_norm'"),
        (CONFIG.replace("algorithms", "algorithm"), "Did you mean 'algorithms'"),
        (
            CONFIG.replace("    layernorm", "  layernorm").partition("    exclude")[0],
            "`layernorm` is an option. Indent it",
        ),
        (CONFIG.replace("    groupnorm", "\tgroupnorm"), "not tabs"),
        ("backend: tritn", "Did you mean 'triton'"),
        ("max_duration: 1ep", "no `algorithms:` block"),
        ("algorithms: {blurpool: {}}", "no `low_precision_norm` entry"),
        ("algorithms:", "no `low_precision_norm` entry"),
        ("", "expected `algorithms:`"),
        (
            "algorithms: {low_precision_groupnorm: {attribute: a}, low_precision_layernorm: {}}",
            "different settings",
        ),
        ("#" * 300_000, "limit of 256 KiB"),
        (LAUGHS, "limit of 100,000 values"),
        (f"a: &a {'x' * 1000}\nbackend: [{'*a,' * 2000}]", "limit of 1,048,576 characters"),
        (f"a: &a [{'x' * 1000}]\nbackend: [{'*a,' * 2000}]", "limit of 1,048,576 characters"),
        ("a: &a [*a]", "limit of 100,000 values"),
        ("[" * 5000, "limit of 64 levels"),
        ("\x00\x01\x02", "not a YAML text file"),
    ],
    ids=lambda value: value[-30:],
)
def test_errors_name_the_file_and_the_cause(load, text, message):
    with pytest.raises(RecipeError, match=f"train.yaml.*{message}"):
        load(text)


def test_no_code_runs(load, tmp_path):
    call = f"!!python/object/apply:os.mkdir ['{tmp_path}/made']"
    assert load(f"elsewhere: {call}\n{CONFIG}") == OPTIONS
    with pytest.raises(RecipeError, match="is not allowed"):
        load(f"exclude: {call}")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("algorithms:\n  low_precision_norm:\nlayernorm: false\n", 3),
        ("algorithms:\n  low_precision_norm:\nseed: 1\nLayerNorm: no", 4),
        ("algorithms:\n  low_precision_norm:\n    groupnorm: true\nsave_format: int8\n", 4),
        ("trainer:\n  algorithms:\n    low_precision_norm:\n  exclude: head\n", 4),
        ("trainer:\n  algorithms:\n    low_precision_norm:\nexclude: head\n", 4),
        ("algorithms:\n  low_precision_groupnorm:\nattribute: unet\n", 3),
    ],
)
def test_an_option_that_has_lost_its_indent(load, text, line):
    with pytest.raises(RecipeError, match=f"line {line}: .* is an option of .* Indent it"):
        load(text)


@pytest.mark.parametrize(
    "text",
    [
        "layernorm: true\nalgorithms:\n  low_precision_norm:\nbackend: nccl\n",
        "algorithms:\n  low_precision_norm: {}\nseed: 1\nlayernorm: true\n",
    ],
)
def test_a_configs_own_key_with_an_options_name(load, text):
    assert load(text) == {}
