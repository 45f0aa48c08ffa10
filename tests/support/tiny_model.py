"""Small instruct models as GGUF files, converted from their published safetensors without torch."""

import json
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind
from gguf.utility import SafetensorsLocal
from huggingface_hub import hf_hub_download

from support import CACHE

# By `model_type`: llama.cpp's architecture, and its name for the way that text is split before it is tokenised.
_FAMILIES = {"llama": (gguf.MODEL_ARCH.LLAMA, "smollm"), "smollm3": (gguf.MODEL_ARCH.SMOLLM3, "llama-bpe")}


def smollm():
    """Too small to summarise, but quick enough for tests."""
    return _converted("SmolLM2-135M-Instruct", Kind.Q8_0, ["model.safetensors"])


def smollm3():
    """A download of 6 GB, and a file of 1.8 GB."""
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    return _converted("SmolLM3-3B", Kind.Q4_0, shards)


def _converted(name, kind, shards):
    path = CACHE / f"{name}-{kind.name}.gguf"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        _convert(f"HuggingFaceTB/{name}", kind, shards, path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path


def _convert(repository, kind, shards, target):
    def read(name):
        return Path(hf_hub_download(repository, name)).read_text(encoding="utf-8")

    config, options = json.loads(read("config.json")), json.loads(read("tokenizer_config.json"))
    architecture, splitter = _FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture], use_temp_file=True)
    _describe(writer, config)
    _add_tokenizer(writer, config, json.loads(read("tokenizer.json")), splitter)
    writer.add_chat_template(options.get("chat_template") or read("chat_template.jinja"))
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for shard in shards:
        for name, tensor in SafetensorsLocal(Path(hf_hub_download(repository, shard))).tensors.items():
            # The embeddings are also the output layer, which suffers most from rounding.
            its_kind = Kind.F32 if len(tensor.shape) == 1 else Kind.Q8_0 if "embed_tokens" in name else kind
            data = _quantized(_reordered(name, tensor.mmap_bytes().view(np.uint16), tensor.shape, config), its_kind)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=its_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _reordered(name, values, shape, config):
    """llama.cpp rotates adjacent pairs, not the two halves of a head."""
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    if count := heads.get(name.split(".")[-2]):
        values = values.reshape(count, 2, -1, shape[1]).swapaxes(1, 2)
    return values.reshape(shape)


def _quantized(values, kind):
    """Some rows at a time, to spare memory. A bfloat16 is the top half of a float32."""
    parts = (values[start : start + 4096] for start in range(0, len(values), 4096))
    return np.concatenate([gguf.quantize((part.astype(np.uint32) << 16).view(np.float32), kind) for part in parts])


def _describe(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_tokenizer(writer, config, tokenizer, splitter):
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(vocabulary, key=vocabulary.get)
    types = {
        text: gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED
        for text, token in added.items()
    }
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types([types.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
