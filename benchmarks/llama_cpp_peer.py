"""llama.cpp as a peer: a Llama's safetensors as GGUF, quantised by llama.cpp itself, and a way to step it.

Build it for this processor, since ready-made packages lack its vector instructions:

    CMAKE_ARGS=-DLLAVA_BUILD=OFF pip install --no-binary llama-cpp-python llama-cpp-python gguf
"""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from harness import THREADS

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}


def write_gguf(config: dict, weights: dict[str, np.ndarray], target: Path) -> None:
    """Write float32 weights, with no vocabulary: the benchmark gives tokens as numbers."""
    writer, size = gguf.GGUFWriter(target, "llama"), config["hidden_size"] // config["num_attention_heads"]
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(size)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    for name, array in weights.items():
        words = name.split(".")
        if words[-2] in ("q_proj", "k_proj"):  # llama.cpp turns neighbours, not the halves of a head
            array = array.reshape(-1, 2, size // 2, array.shape[1]).swapaxes(1, 2).reshape(array.shape)
        layer = f"blk.{words[2]}." if words[1] == "layers" else ""
        writer.add_tensor(f"{layer}{_NAMES[words[-2]]}.weight", array.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize(source: Path, target: Path, kind: str) -> None:
    """Write the file that `llama-quantize` would, for a kind such as Q4_0."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source}")


class Decoder:
    """One sequence, through the C interface. `step` gives the last token's logits, or those of `each`."""

    def __init__(self, file: Path, vocabulary: int, longest: int, flash_attention: bool) -> None:
        llama_cpp.llama_backend_init()
        self._vocabulary = vocabulary
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(file), llama_cpp.llama_model_default_params()
        )
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = longest
        options.n_threads = options.n_threads_batch = THREADS
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, options)

    def reset(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)

    def step(self, ids: list[int], each: bool = False) -> np.ndarray:
        tokens, wanted = (llama_cpp.llama_token * len(ids))(*ids), (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        if each:
            batch.logits = wanted
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        shape = (len(ids), self._vocabulary) if each else (self._vocabulary,)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)


_SILENT = llama_cpp.llama_log_callback(lambda level, text, data: None)
llama_cpp.llama_log_set(_SILENT, None)
