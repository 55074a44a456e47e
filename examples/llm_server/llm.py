"""The model and its engine. Nothing here knows of relight."""

from typing import Any

import torch
import transformers

# The most tokens of a request, its prompt included.
LONGEST = 2048


def load(name: str | None) -> Any:
    if name:
        return transformers.AutoModelForCausalLM.from_pretrained(name).cuda().eval()
    config = transformers.LlamaConfig(
        vocab_size=32000,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.LlamaForCausalLM(config).eval()


def manager_of(model: Any, **settings: Any) -> Any:
    """An engine that decodes greedily, replays CUDA graphs, and prepares a batch ahead."""
    defaults = {
        "block_size": 32,
        "num_blocks": 512,
        "max_batch_tokens": 128,
        "use_cuda_graph": True,
        "use_async_batching": True,
        "q_padding_interval_size": 64,
        "kv_padding_interval_size": 1024,
    }
    end = model.generation_config.eos_token_id
    return model.init_continuous_batching(
        transformers.GenerationConfig(do_sample=False, eos_token_id=-1 if end is None else end),
        transformers.ContinuousBatchingConfig(**defaults | settings),
    )
