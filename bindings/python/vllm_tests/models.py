"""Small random models, whose answers depend on every token's state."""

import random
import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

TOKENIZER = Path(__file__).parents[3] / "tests/goldens/tiny/llama-head-64"
COMMON = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
    "initializer_range": 0.3,
}
LLAMA = {"num_key_value_heads": 2, "head_dim": 64}
MAMBA2 = {
    "num_key_value_heads": 2,
    "layer_types": ["mamba", "attention", "attention", "mamba"],
    "shared_intermediate_size": 256,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 8,
    "mamba_d_head": 32,
    "mamba_d_state": 16,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 32,
    "position_embedding_type": "nope",
    "attention_multiplier": 0.2,
    "initializer_range": 0.1,
}
GDN = {
    "num_key_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 64,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "initializer_range": 0.1,
}


def save_model(folder, family, sizes):
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | sizes)).save_pretrained(folder)
    for file in TOKENIZER.glob("tokenizer*"):
        shutil.copy(file, folder)
    return folder


def random_text(seed, tokens=700):
    return random.Random(seed).choices(range(3, 259), k=tokens)
