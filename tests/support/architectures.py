"""A tiny model, and a batch for it, of every causal and vision-language architecture in transformers.

    for name in architectures():
        model = tiny_model(name)
        loss_of(model, batch_for(name, seed=0)).backward()

A config is the class's default one with every size cut down by its name. `SPECIAL` has what the names do not settle.
"""

import copy
import dataclasses
import functools
import importlib.util
import inspect
import re

import torch
from torch.utils._pytree import tree_map_only

from tests.support.ranks import DEVICE

WIDTH, HEADS, HEAD, INNER, LAYERS, VOCABULARY, IMAGE, PATCH = 32, 4, 8, 48, 4, 160, 16, 4
PLAIN_TOKENS = range(10, 60)
"""The ids that no config gives a meaning."""
_LARGEST_MODEL = 5_000_000

_SIZES = [
    (WIDTH, """
        hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim lru_width
        out_hidden_size projection_dim projector_hidden_size projection_hidden_dim projection_hidden_size
        text_hidden_size vision_hidden_size encoder_hidden_size decoder_hidden_size output_dim input_embedding_size
        output_embedding_size image_text_hidden_size pooler_output_size latent_channels base_channels codebook_dim
        output_channels dim_model_base image_token_embed_dim projector_input_dim projector_output_dim
        vision_output_dim adapter_in_dim adapter_out_dim hidden_size_global backbone_hidden_size ple_embed_dim
        router_hidden_size shape_embed_dim pronunciation_embed_dim subpatch_hidden_size downsample_hidden_size
        conv_output_size ext_pw_out_channel nemo_conv_channels depthwise_separable_out_channel mm_embed_dim
        output_proj_dims adapter_input_size vector_quantization_hidden_dimension
    """),
    (INNER, """
        intermediate_size d_ff d_inner dff dim_ff ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim mlp_dim
        feed_forward_size intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size prompt_mid_dim
        mlp_only_intermediate_size decoder_intermediate_size projection_intermediate_size
        alignment_intermediate_size merged_hidden_size
    """),
    (24, """
        moe_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size share_expert_dim
        shared_intermediate_size moe_shared_expert_intermediate_size expert_ffn_hidden_size
    """),
    (16, """
        kv_lora_rank q_lora_rank o_lora_rank moe_hidden_size index_head_dim indexer_head_dim index_topk mamba_d_head
        mamba_head_dim hc_lowrank codebook_size num_embeddings audio_vocab_size num_centroids
    """),
    (HEAD, """
        head_dim d_head d_kv dim_head kv_channels attention_head_size v_head_dim qk_rope_head_dim qk_nope_head_dim
        linear_head_dim linear_key_head_dim linear_value_head_dim swa_head_dim global_head_dim resampler_head_dim
        resampler_dim_head mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size adapter_rank
        laurel_rank hidden_size_per_layer_input loop_gate_rank num_filters
    """),
    (HEADS, """
        num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads num_key_value_heads num_kv_heads num_query_groups
        linear_num_heads linear_num_key_heads linear_num_value_heads swa_num_attention_heads swa_num_key_value_heads
        num_sliding_attention_heads index_n_heads index_num_heads indexer_n_heads resampler_heads resampler_n_heads
        conf_num_attention_heads mamba_n_heads mamba_num_heads
    """),
    (4, """
        num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num rotary_dim num_query_tokens
        latent_query_num resampler_n_latents resampler_num_latents mm_tokens_per_image mamba_dt_rank time_step_rank
        prompt_length centroid_intermediate_top_k
    """),
    (2, """
        num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts o_groups num_codebooks depth
        num_blocks encoder_layers decoder_layers num_encoder_layers num_decoder_layers decoder_num_layers
        conf_num_hidden_layers resampler_depth num_global_layers aligner_num_add_layers num_quantizers
        num_layers_per_stack
    """),
    (1, "n_group topk_group n_groups num_expert_group first_k_dense_replace num_dense_layers"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers layers max_window_layers"),
    (VOCABULARY, """
        vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size shape_vocab_size
        encoder_hash_byte_group_vocab ngram_vocab_size_base
    """),
    (256, "max_position_embeddings n_positions n_ctx max_seq_len model_max_length original_max_position_embeddings"),
    (IMAGE, "image_size"),
    (PATCH, "patch_size"),
]  # fmt: skip
_SIZE_OF = {key: size for size, keys in _SIZES for key in keys.split()}
_IS_DROPOUT = re.compile(r"dropout|pdrop|layerdrop|drop_path|drop_rate|jitter")
_IS_TOKEN = re.compile(r"_id$|_token_index$")

_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24}
_SAM = {"window_size": 2, "global_attn_indexes": (1, 3), "num_pos_feats": 16, "mlp_dim": INNER}
_SMALL_QUANTISER = {"channel_multiplier": (1, 1), "num_res_blocks": 1, "resolution": IMAGE}
_MOLMO = {
    "vision_config": {"image_size": [IMAGE, IMAGE], "num_position_embeddings": 16},
    "adapter_config": {"vision_feature_layer": [2, 1]},
}
_ASSISTANT = {"num_kv_shared_layers": LAYERS, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8}
_LATENT_ATTENTION = "num_attention_heads num_key_value_heads kv_lora_rank q_lora_rank qk_nope_head_dim v_head_dim"
_TILES = {"image_grid_pinpoints": [[IMAGE, IMAGE]]}
_SQUARE = {"image_size": (IMAGE, IMAGE), "patch_size": (PATCH, PATCH)}

SPECIAL = {
    **dict.fromkeys("glm4v_text glm_ocr_text paddleocr_vl_text qwen2_vl_text qwen2_5_vl_text".split(), _MROPE),
    **{kind: {"head_dim": HEAD} for kind in "hunyuan_v1_dense hunyuan_v1_moe ministral".split()},
    **dict.fromkeys("llava_next llava_next_video llava_onevision".split(), _TILES),
    **{kind: {"image_token_index": 99} for kind in "blip-2 instructblip".split()},
    **{kind: {"insert_layer_id": 1, "image_token_id": 99} for kind in "minicpm_ocr minicpmv4_6 minicpmv4_7".split()},
    **{kind: {"vision_start_token_id": 98} for kind in "qwen2_5_omni_thinker qwen3_omni_moe_thinker".split()},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "got_ocr2_vision": _SAM,
    "hunyuan_vl_text": {"head_dim": HEAD, "rope_parameters": _ROPE | {"mrope_section": [1, 1, 1, 1]}},
    "hunyuan_vl_vision": {"max_image_size": 64},
    "instructblipvideo": {"video_token_index": 99},
    "internvl_vision": _SQUARE,
    "kosmos_2_5_vision_model": {"patch_embed_hidden_size": 48},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "nemotron_h_omni": {"image_token_id": 99},
    "pix2struct_vision_model": {"patch_embed_hidden_size": 48},
    "qianfan_ocr_vision": _SQUARE,
    "vipllava": {"vision_feature_layer": (-2, 1)},
    "apertus1p5": {"image_token_offset": 100, "audio_token_offset": 116, "vision_config": _SMALL_QUANTISER},
    "chameleon": {
        "vocabulary_map": {"<image>": 99}
        | {f"IMGIMG{chr(65 + i // 10)}{chr(65 + i % 10)}Z": 100 + i for i in range(16)},
        "vq_config": _SMALL_QUANTISER,
    },
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}},
        "logit_scale": 1.0,
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": WIDTH}},
    "deepseek_ocr2_sam_vision_model": _SAM | {"image_size": 192, "downsample_channels": [WIDTH, WIDTH]},
    "deepseek_ocr2_text": {"num_experts_per_tok": 2, "mlp_layer_types": ["dense", *["sparse"] * 3]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": {"canvas_length": 8, "text_config": _EXPERTS},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {f"swa_{key}": _SIZE_OF[key] for key in _LATENT_ATTENTION.split()} | {"swa_head_dim": 2 * HEAD},
    "emu3": {
        "vocabulary_map": {"<image>": 99, "<|extra_200|>": 98}
        | {f"<|visual token{i:06}|>": 100 + i for i in range(16)},
        "vq_config": {"channel_multiplier": (1, 1), "num_res_blocks": 1, "attn_resolutions": (1,)},
    },
    "ernie4_5_vl_moe_text": {
        "rope_parameters": _ROPE | {"mrope_section": [1, 1, 2]},
        "moe_intermediate_size": [24, 16],
    },
    "falcon_h1": {"mamba_d_ssm": 64, "mamba_d_head": 16},
    "florence_vision": {
        "depths": (1, 1, 1, 1),
        "embed_dim": (8, 8, 16, 16),
        "num_heads": (2,) * 4,
        "num_groups": (2,) * 4,
    },
    "gemma3n_text": {"num_kv_shared_layers": 1, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gemma4": {"vision_config": ("gemma4_vision", {})},
    "gemma4_vision": {"pooling_kernel_size": 2, "position_embedding_size": 16},
    "gemma4_assistant": {"text_config": ("gemma4_text", _ASSISTANT)},
    "gemma4_unified": {"vision_config": ("gemma4_unified_vision", {"pooling_kernel_size": 1, "mm_posemb_size": 16})},
    "gemma4_unified_assistant": {"text_config": ("gemma4_unified_text", {"num_kv_shared_layers": LAYERS})},
    "glm4v_moe_text": {"head_dim": 16, "rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 0.5}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": _TILES
    | {
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
        "spatial_target_layers": [0, 1, 2, 3],
        "vision_config": {"hidden_size": 64},
    },
    "hy_v4_vl_vision": {"max_image_size": 64},
    "inkling_vision": {"num_hidden_layers": 2},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"intermediate_layers_indices": [1], "vision_output_dim": 2 * WIDTH},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    **{kind: {"out_hidden_size": 4 * WIDTH} for kind in ("muse_glimmer", "muse_spark")},
    "muse_spark_audio": {"hidden_sizes": (8, 8, 16, 16), "depths": (1, 1, 1, 1)},
    "nemotron": {"num_key_value_heads": 2},
    "pp_formulanet_vision": _SAM | {f"post_conv_{part}_channels": WIDTH for part in ("in", "mid", "out")},
    "qwen2_5_omni_text": _MROPE,
    "qwen4_exp_text": _INDEXER | {"indexer_compress_ratio": 2},
    "radio": {"video_temporal_patch_size": 2, "max_img_size": 64, "patch_dim": 48, "video_patch_dim": 96},
    "reformer": {"axial_pos_embds_dim": (8, 24), "axial_pos_shape": (2, 4), "hash_seed": 0},
    "sam_vision_model": _SAM,
    "step3p5": {"sliding_window": 4},
    "unlimited_ocr_sam_vision_model": _SAM | {"downsample_channels": (WIDTH, WIDTH)},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
}
"""By model type. A dict under the name of a sub-config goes to that one, and a pair also gives its model type."""


NEED_TIMM = {f"{family}ForConditionalGeneration" for family in ("FastVlm", "Gemma3n", "PerceptionLM")}


def architectures():
    """The names of the classes that can be built here."""
    from transformers.models.auto import modeling_auto

    names = {*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), *vision_language_architectures()}
    return sorted(names if importlib.util.find_spec("timm") else names - NEED_TIMM)


def vision_language_architectures():
    from transformers.models.auto import modeling_auto

    return sorted(set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()))


def model_class(name):
    import transformers

    return getattr(transformers, name)


def tiny_config(name):
    return copy.deepcopy(_tiny_config(name))


def tiny_model(name, seed=0):
    """In training mode, and without dropout."""
    kind, config = model_class(name), tiny_config(name)  # an import may draw random numbers
    torch.manual_seed(seed)
    return kind(config).train()


def trained_model(name):
    """With noise on all that is saved. No two tensors are then alike, and no gate that starts at zero hides a part."""
    model = tiny_model(name)
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        if tensor.is_floating_point():
            tensor.data += 0.02 * torch.randn_like(tensor)
    for key, buffer in model.named_buffers():
        if key.endswith("balancing_biases"):
            buffer[-1] = -1.0  # a constant of Zaya's, which from_pretrained writes over whatever the file has
    return model


@functools.cache
def _tiny_config(name):
    config = _shrunk(_default_config(model_class(name).config_class), {}, {})
    with torch.device("meta"):
        sizes = {key: p.numel() for key, p in model_class(name)(copy.deepcopy(config)).named_parameters()}
    assert sum(sizes.values()) < _LARGEST_MODEL, f"{name} is not tiny: see {max(sizes, key=sizes.get)}"
    return config


def _default_config(kind):
    if kind.model_type.endswith("_assistant"):  # their defaults fail their own checks
        return kind(**{key: _shrunk_of_type(*pair, {}) for key, pair in SPECIAL[kind.model_type].items()})
    return kind()


def _shrunk_of_type(model_type, special, tokens):
    import transformers

    return _shrunk(transformers.AutoConfig.for_model(model_type), special, tokens)


def _shrunk(default, special, tokens):
    """`tokens` has the new id of each special token so far, so that sub-configs agree."""
    import transformers

    special = copy.deepcopy(SPECIAL.get(default.model_type, {}) | special)
    declared = {field.name: field.default for field in dataclasses.fields(default)}
    values = {key: vars(default)[key] for key in declared if key in vars(default)}
    options = {}
    for key, value in values.items():
        if key.endswith("_config") and isinstance(special.get(key), tuple):
            options[key] = _shrunk_of_type(*special.pop(key), tokens)
        elif isinstance(value, transformers.PreTrainedConfig):
            options[key] = _shrunk(value, special.pop(key, {}), tokens)
        elif type(value) is int and key in _SIZE_OF and value > 0 and key not in special:
            options[key] = min(value, _SIZE_OF[key])
        elif type(value) is int and _IS_TOKEN.search(key) and value >= PLAIN_TOKENS.start:
            options[key] = tokens.setdefault(value, PLAIN_TOKENS.stop + len(tokens))
        elif key == "eos_token_id" and isinstance(value, list):
            options[key] = 2
        elif type(value) is float and _IS_DROPOUT.search(key):
            options[key] = 0.0
        elif key in ("is_decoder", "use_cache"):
            options[key] = key == "is_decoder" and (value or "is_decoder" not in special)
        elif declared[key] is not None or key == "rope_parameters":
            options[key] = copy.deepcopy(value)
    if sections := (options.get("rope_parameters") or {}).get("mrope_section"):
        options["rope_parameters"]["mrope_section"] = [2, 1, 1][: len(sections)]
    depth = special.get("num_hidden_layers", LAYERS)
    options |= _one_layer_of_each_kind(values, getattr(default, "num_hidden_layers", None), depth)
    return type(default)(**options | special)


def _one_layer_of_each_kind(values, depth, new_depth):
    """The lists that have an entry for each layer, cut down."""
    lists = {key: value for key, value in values.items() if isinstance(value, list | tuple) and len(value) == depth}
    lists = {key: value for key, value in lists.items() if list(value) != list(range(depth))}
    if not lists or depth <= new_depth:
        return {}
    kinds = [str(row) for row in zip(*lists.values(), strict=True)]
    first_of_a_kind = sorted(range(depth), key=lambda layer: kinds.index(kinds[layer]) != layer)
    kept = sorted(first_of_a_kind[:new_depth])
    shrunk = {key: [value[layer] for layer in kept] for key, value in lists.items()}
    if "intermediate_size" in shrunk:
        shrunk["intermediate_size"] = [INNER] * new_depth
    if "num_attention_heads_per_layer" in shrunk:
        shrunk["num_attention_heads_per_layer"] = [HEADS] * new_depth
    return shrunk


# Batches


def batch_for(name, seed):
    """One sequence. That of a vision-language model has an image, unless `gets_images` says no."""
    generator = torch.Generator().manual_seed(seed)
    with torch.device("cpu"):
        batch = (
            _image_batch(name, generator, *_image_layout(name)) if gets_images(name) else _text_batch(name, generator)
        )
    return tree_map_only(torch.Tensor, lambda each: each.to(DEVICE), batch)


def gets_images(name):
    return name in vision_language_architectures() and name not in WITHOUT_IMAGES


WITHOUT_IMAGES = {"Mistral4ForCausalLM", "EvollaForProteinText2Text"}
"""They take none."""


def _arguments_of(name):
    return inspect.signature(model_class(name).forward).parameters


def _text_batch(name, generator):
    config = _tiny_config(name)
    rows = config.num_codebooks if name.startswith("Musicgen") else 1
    tokens = torch.randint(PLAIN_TOKENS.start, PLAIN_TOKENS.stop, (rows, 8), generator=generator)
    if "Assistant" in name:  # it reads another model's states
        text = config.text_config
        heads = {kind: text.per_layer_config[at] for at, kind in enumerate(text.layer_types)}
        shapes = {kind: (2, 1, layer.num_key_value_heads, 8, layer.head_dim) for kind, layer in heads.items()}
        states = {kind: tuple(torch.randn(shape, generator=generator)) for kind, shape in shapes.items()}
        return {"inputs_embeds": torch.randn(1, 8, 2 * WIDTH, generator=generator), "shared_kv_states": states}
    others = {"decoder_input_ids", "qformer_input_ids"} & _arguments_of(name).keys()
    return {"input_ids": tokens} | dict.fromkeys(others, tokens)


_PATCHES, _PATCH_VALUES = (IMAGE // PATCH) ** 2, 3 * PATCH * PATCH
_PIXEL_SHAPES = [
    (1, 3, IMAGE, IMAGE),
    (1, 1, 3, IMAGE, IMAGE),
    (1, 2, 3, IMAGE, IMAGE),
    (1, 1, 4, 3, IMAGE, IMAGE),
    (_PATCHES, 2 * _PATCH_VALUES),
    (_PATCHES, _PATCH_VALUES),
    (_PATCHES, 3, PATCH, PATCH),
    (1, _PATCHES, 3, PATCH, PATCH),
    (1, _PATCHES, _PATCH_VALUES),
    (1, _PATCHES, _PATCH_VALUES + 2),
    (1, 3, PATCH, _PATCHES * PATCH),
    (_PATCHES, 2 * PATCH, 2 * PATCH, 3),
    (4, 2, PATCH, PATCH, 3),
    (1, 3, 192, 192),
]
_PLACEHOLDER_COUNTS = [4, 16, 1, 0, 17, 2, 3, *range(5, 16), *range(18, 41), 64, 72, 145]


@functools.cache
def _image_layout(name):
    """The shape of the pixels, and the number of tokens that stand for them: the first with which the plain model runs,
    and its loss depends on the image. Only a processor knows them, and that needs files from the Hub."""
    with torch.random.fork_rng([]), torch.no_grad():
        model, errors = trained_model(name), {}
        for shape in _PIXEL_SHAPES:
            for count in _PLACEHOLDER_COUNTS:
                batch, other = (
                    _image_batch(name, torch.Generator().manual_seed(seed), shape, count) for seed in (0, 1)
                )
                other |= {key: batch[key] for key in batch if key not in _PIXEL_ARGUMENTS}
                try:
                    if not torch.equal(_logits(model, batch), _logits(model, other)):
                        return shape, count
                except Exception as error:
                    if shape not in errors or "tokens" in errors[shape]:
                        errors[shape] = f"{type(error).__name__}: {error}"
    raise AssertionError(f"no image suits {name}: {errors}")


_PIXEL_ARGUMENTS = ["flattened_patches", "pixel_values", "pixel_values_images", "high_res_pixel_values"]


def _image_batch(name, generator, shape, count):
    config, batch, side = _tiny_config(name), _text_batch(name, generator), IMAGE // PATCH
    owner = getattr(config, "vlm_config", config)
    ids = (getattr(owner, key, None) for key in ("image_patch_id", "image_token_id", "image_token_index"))
    placeholder = next((each for each in ids if each is not None), 99)
    first, rest = batch["input_ids"].split([2, 6], dim=1)
    tokens = torch.cat([first, torch.full((1, count), placeholder), rest], dim=1)
    is_image = (tokens == placeholder).long()
    offered = dict.fromkeys(_PIXEL_ARGUMENTS, torch.randn(shape, generator=generator)) | {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        **dict.fromkeys(["mm_token_type_ids", "moe_mm_token_type_ids", "image_embeds_position_mask"], is_image),
        "image_sizes": torch.tensor([[IMAGE, IMAGE]]),
        "image_grid_thw": torch.tensor([[1, side, side]]),
        **dict.fromkeys(["spatial_shapes", "target_sizes", "image_grid_hw"], torch.tensor([[side, side]])),
        "image_position_ids": torch.cartesian_prod(torch.arange(side), torch.arange(side))[None],
        "image_merge_sizes": torch.tensor([2]),
        "aspect_ratio_ids": torch.tensor([[6]]),
        "aspect_ratio_mask": torch.ones(1, 1, 4, dtype=torch.long),
        "image_attention_mask": torch.ones(1, tokens.shape[1], 1, dtype=torch.long),
        "image_token_pooling": torch.arange(_PATCHES).view(4, 4),
        "image_grids": torch.tensor([[2, 2, 0, 0]]),
        "bbox": torch.zeros(1, tokens.shape[1], 4),
    }
    takes = set(_arguments_of(name))
    if config.model_type == "diffusion_gemma":  # it hands them on to its encoder
        takes |= {"pixel_values", "image_position_ids", "mm_token_type_ids"}
    batch = {key: value for key, value in (batch | offered).items() if key in takes}
    return batch | _OWN_INPUTS.get(config.model_type, lambda batch, config: {})(batch, config)


def _robot_inputs(batch, config):
    noise = batch["pixel_values"].flatten()[: 8 * 32].view(1, 8, 32)
    return {"noise": noise, "timestep": torch.tensor([0.5]), "pixel_attention_mask": torch.ones(1, 1, dtype=torch.bool)}


def _numbered_patches(batch, config):
    patches = batch["flattened_patches"].clone()
    patches[..., :2] = 1  # the row and the column
    return {"flattened_patches": patches}


def _after_tokens(*keys):
    def mark(batch, config):
        tokens = batch["input_ids"].clone()
        for at, key in enumerate(keys):
            tokens[0, 1 - at] = getattr(config, key)
        return {"input_ids": tokens}

    return mark


def _masked_pixels(*shape):
    return lambda batch, config: {"pixel_attention_mask": torch.ones(shape, dtype=torch.bool)}


_OWN_INPUTS = {
    "granite_docling": _masked_pixels(1, 1),
    "kosmos-2.5": _numbered_patches,
    "lfm2_vl": _masked_pixels(1, _PATCHES),
    "llava": lambda batch, config: {"image_sizes": None},
    "molmo3": lambda batch, config: {
        "image_position_ids": torch.nn.functional.pad(batch["image_position_ids"][0], (1, 0))
    },
    "ovis2_5": _after_tokens("image_start_token_id", "image_end_token_id"),
    "pi0": lambda batch, config: _robot_inputs(batch, config) | {"state": torch.ones(1, 32)},
    "pi05": _robot_inputs,
    "pix2struct": lambda batch, config: _numbered_patches(batch, config) | {"attention_mask": None},
    "qwen2_5_omni_thinker": _after_tokens("vision_start_token_id"),
    "qwen3_omni_moe_thinker": _after_tokens("vision_start_token_id"),
}


def _logits(model, batch):
    return model(**batch).logits.flatten(0, -2)


def loss_of(model, batch):
    """The same for every architecture, since their own losses differ in what labels they take."""
    logits = _logits(model, batch)
    return torch.nn.functional.cross_entropy(logits, torch.arange(len(logits)) % logits.shape[1])
