"""Small copies of the architectures in transformers, timm and diffusers, with guesses at their inputs."""

import contextlib
import functools
import inspect
import itertools
import re

import torch

from normsurgery.surgery.swap.selection import find_norms

BATCH, TOKENS, WIDTH = 2, 8, 64
MOST_PARAMETERS = 30_000_000
# The first pattern that matches a setting's whole name gives its value. A setting is never made larger.
SIZES = {
    r"(num_|n_|)(hidden_|single_|refiner_|dual_|encoder_|decoder_|)(layers?|blocks)|depth": 2,
    r"(num_|n_|)(attention_|key_value_|kv_|encoder_|decoder_|encoder_attention_|decoder_attention_|)heads?": 2,
    r"(attention_|)head_dim|d_kv|kv_channels": WIDTH // 2,
    r"hidden_size|d_model|n_embd|embed_dim|embedding_size|dim|hidden_dim|emb_dim|projection_dim": WIDTH,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|d_ff|n_inner)": WIDTH,
    r"(num_|n_)(local_|routed_|)experts": 8,
    r"num_experts_per_tok|moe_topk|n_group|topk_group": 2,
    r"(text_|)vocab_size": 512,
    r"max_position_embeddings": 512,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
}
DIFFUSERS_SIZES = {
    r".*(joint_attention|cross_attention|projection|text|text_embed|cap_feat|context)_dim|caption_channels": WIDTH,
    r"sample_size": 8,
    r"base_dim": 16,
    r"layers_per_block|num_res_blocks": 1,
}


def attempts(build):
    """Yields the model with each guess at its inputs. Nothing if it cannot be built small, or has no norm."""
    try:
        with torch.device("meta"):
            sketch = build()[0]
        if sum(p.numel() for p in sketch.parameters()) > MOST_PARAMETERS or not find_norms(sketch):
            return
        model, guesses = build()
    except Exception:
        return
    for norm in find_norms(model):
        for parameter in norm.module.parameters(recurse=False):
            parameter.data += 0.2 * torch.randn_like(parameter)
    # Some layers start at zero, and would hide what the norms before them compute.
    for parameter in model.parameters():
        if parameter.dim() > 1 and parameter.is_floating_point() and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    for inputs in guesses:
        yield model.float().eval(), inputs


def shrunk(settings, sizes):
    """Those of the settings that change."""
    changes = {}
    for name, value in settings.items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
        if type(value) is int and size is not None and size < value:
            changes[name] = size
    return changes


def accepted(model, **inputs):
    return {
        name: value for name, value in inputs.items() if name in inspect.signature(model.forward).parameters
    }


# transformers


def shrink_config(config):
    layers = getattr(config, "num_hidden_layers", None)
    for name, size in shrunk(vars(config), SIZES).items():
        setattr(config, name, size)
    for name, value in list(vars(config).items()):
        if hasattr(value, "to_dict") and hasattr(value, "model_type"):
            shrink_config(value)
        elif isinstance(value, list) and len(value) == layers and layers > config.num_hidden_layers:
            setattr(
                config, name, [value[0], value[-1]]
            )  # a hybrid model often ends with its other kind of layer
    if hasattr(config, "use_cache"):
        config.use_cache = False
    return config


def from_transformers(name):
    import transformers

    config = shrink_config(transformers.AutoConfig.for_model(name))
    model = transformers.AutoModel.from_config(config, dtype=torch.float32)
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", 64)
    side = side if isinstance(side, int) else side[0]
    tokens = torch.randint(3, 20, (BATCH, TOKENS))
    text = accepted(model, input_ids=tokens)
    others = [
        {"pixel_values": torch.randn(BATCH, getattr(vision, "num_channels", 3), side, side)},
        {"input_values": torch.randn(BATCH, 2000)},
        {"input_features": torch.randn(BATCH, 2 * TOKENS, getattr(config, "input_feat_per_channel", 80))},
    ]
    others = [each for each in others if accepted(model, **each) and side <= 384]
    decoder = accepted(model, decoder_input_ids=tokens)
    guesses = [text, *others, *(text | each for each in others)]
    return model, [decoder | guess for guess in guesses if guess]


def transformers_builders():
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    return {name: functools.partial(from_transformers, name) for name in MODEL_MAPPING_NAMES}


# timm

SMALLEST_FIRST = "test atto zepto femto pico nano xxs micro mini _xs tiny _ti _t _b0 small _s".split()


def from_timm(name):
    import timm

    try:
        model = timm.create_model(name, num_classes=10, img_size=64)
    except Exception:
        model = timm.create_model(name, num_classes=10)
    return model, [
        {"x": torch.randn(BATCH, 3, side, side)} for side in (64, model.pretrained_cfg["input_size"][1])
    ]


def timm_builders():
    """Each file of timm is one architecture. Its smallest model stands for it, as far as names tell."""
    import timm

    def rank(name):
        return next((index for index, word in enumerate(SMALLEST_FIRST) if word in name), len(SMALLEST_FIRST))

    families = {family: timm.list_models(module=family) for family in timm.list_modules()}
    return {
        family: functools.partial(from_timm, min(names, key=rank))
        for family, names in families.items()
        if names
    }


# diffusers


def from_diffusers(cls):
    defaults = {name: each.default for name, each in inspect.signature(cls.__init__).parameters.items()}
    settings = shrunk(defaults, SIZES | DIFFUSERS_SIZES)
    for name, value in defaults.items():
        if name.endswith("block_out_channels") and isinstance(value, tuple | list):
            settings[name] = [32] * len(value)
        elif re.fullmatch(r"axes_dims?(_rope)?|rope_axes_dim", name) and isinstance(value, tuple | list):
            settings[name] = [WIDTH // 2 - 8 * (len(value) - 1), *[8] * (len(value) - 1)]
    model = cls(**settings)
    channels = (defaults | settings).get("in_channels") or 3
    context = torch.randn(BATCH, 3, WIDTH)
    conditions = accepted(
        model,
        timestep=torch.tensor([1, 3]),
        encoder_hidden_states=context,
        pooled_projections=context[:, 0],
        img_ids=torch.randn(16, 3),
        txt_ids=torch.randn(3, 3),
        img_shapes=[(1, 4, 4)] * BATCH,
        return_dict=False,
    )
    extras = [
        accepted(model, encoder_attention_mask=torch.ones(BATCH, 3), guidance=torch.tensor([2.0, 3.0])),
        accepted(model, class_labels=torch.tensor([1, 2])),
    ]
    side = 32 if channels == 3 else 8
    shapes = [(channels, side, side), (channels, 5, side, side), (5, channels, side, side), (16, channels)]
    first = next(iter(inspect.signature(model.forward).parameters))
    return model, [
        {first: torch.randn(BATCH, *shape), **conditions, **extra}
        for extra, shape in itertools.product([{}, *filter(None, extras)], shapes)
    ]


def diffusers_builders():
    import diffusers

    builders = {}
    for name in dir(diffusers.models):
        with contextlib.suppress(ImportError, RuntimeError, AttributeError):  # it needs another library
            cls = getattr(diffusers.models, name)
            if inspect.isclass(cls) and issubclass(cls, diffusers.ModelMixin):
                builders[name] = functools.partial(from_diffusers, cls)
    return builders


LIBRARIES = {"transformers": transformers_builders, "timm": timm_builders, "diffusers": diffusers_builders}
