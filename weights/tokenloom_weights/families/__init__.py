"""Finds a config's family, and refuses whatever the decoder would compute wrongly."""

from tokenloom_weights.families.family import Family
from tokenloom_weights.families.gemma4 import GEMMA4, GEMMA4_UNIFIED
from tokenloom_weights.families.gpt2 import GPT2
from tokenloom_weights.families.gpt_oss import GPT_OSS
from tokenloom_weights.families.granite import GRANITE, GRANITE_MOE
from tokenloom_weights.families.llama import LLAMA
from tokenloom_weights.families.mistral import MISTRAL
from tokenloom_weights.families.qwen2 import QWEN2
from tokenloom_weights.families.qwen3 import QWEN3
from tokenloom_weights.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from tokenloom_weights.families.qwen3_moe import QWEN3_MOE
from tokenloom_weights.families.smollm3 import SMOLLM3
from tokenloom_weights.settings import Settings
from tokenloom_weights.spec import CheckpointError, ModelSpec

FAMILIES = {
    "gemma4": GEMMA4,
    "gemma4_text": GEMMA4,
    "gemma4_unified": GEMMA4_UNIFIED,
    "gemma4_unified_text": GEMMA4_UNIFIED,
    "gpt2": GPT2,
    "gpt_oss": GPT_OSS,
    "granite": GRANITE,
    "granitemoe": GRANITE_MOE,
    "granitemoeshared": GRANITE_MOE,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5_MOE,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_5_text": QWEN3_5,
    "qwen3_moe": QWEN3_MOE,
    "smollm3": SMOLLM3,
}

# Settings that change the arithmetic without adding a tensor, so that matching the weights can't
# catch them, each with the one value that changes nothing.
NOT_IMPLEMENTED: dict[str, object] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "is_causal": True,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layers": None,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_traditional": False,
    "scale_attn_by_inverse_layer_idx": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}


def read_config(config: Settings) -> tuple[Family, ModelSpec]:
    family = FAMILIES.get(config.get("model_type", str))
    if family is None:
        raise config.unsupported(
            "model_type", f"Choose a model of one of these types: {', '.join(FAMILIES)}."
        )
    # A classifier, or a model with code of its own, keeps the model_type of the one it was built on.
    known = [name.lower() for name in family.architectures]
    if any(str(name).lower() not in known for name in config.get("architectures", list, [])):
        raise config.unsupported("architectures", f"Choose a {family.architectures[0]} model.")
    for key in ("quantization_config", "quantization", "compression_config"):
        if (given := config.values.get(key)) and not (
            isinstance(given, dict) and given.get("quant_method") in family.implements
        ):
            raise CheckpointError(
                f"{config.origin} has a {key}, and tokenloom doesn't load quantised checkpoints. "
                "Choose the same model's original bf16, fp16 or fp32 weights."
            )
    config = text_config(config)
    config.refuse_unless(
        **{key: value for key, value in NOT_IMPLEMENTED.items() if key not in family.implements}
    )
    return family, family.read_spec(config)


def text_config(config: Settings) -> Settings:
    """A multimodal checkpoint has its text model's settings in a section. Either level may tie the head."""
    if not config.has("text_config"):
        return config
    text = config.section("text_config")
    return text.with_values(tie_word_embeddings=True) if config.flag("tie_word_embeddings") else text
