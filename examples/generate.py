"""Chat with SmolLM2-135M-Instruct, built from `td.sym` and its safetensors file.

Each step of a stream reads the new tokens, appends to the cache, and draws the next token.

    pip install "treadle[examples]"
    python examples/generate.py [PROMPT] [--weights int8] [--temperature 0.7] [--top-p 0.9]
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes  # noqa: F401 (it teaches NumPy the file's bfloat16)
import numpy as np
from safetensors.numpy import load_file

import treadle as td
from treadle import sym

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CANDIDATES = 50  # the likeliest tokens, among which top-p chooses


def decoder(config: dict, last_only: bool = True) -> dict[str, td.Symbol]:
    """Return Llama's outputs: the logits that follow the last of `ids`, or each, and the longer cache."""
    heads, size = config["num_key_value_heads"], config["hidden_size"] // config["num_attention_heads"]
    ids = sym.Variable("ids", ("batch", "length"), "int64")
    batch, length = ids.shape

    def norm(x, name):
        return sym.rms_norm(x, sym.Variable(f"model.{name}.weight"), eps=config["rms_norm_eps"])

    def linear(x, name):
        return sym.linear(x, sym.Variable(f"model.{name}.weight"))

    def past(name):
        return sym.Variable(f"past.{name}", ("batch", heads, "past", size), "float32")

    start = past("0.key").shape[2]
    speeds = np.float32(config["rope_theta"] ** (-np.arange(0, size, 2) / size))
    angles = sym.arange(start, start + length).astype("float32")[:, None] * speeds
    cos, sin, outputs = sym.cos(angles), sym.sin(angles), {}
    x = sym.Variable("model.embed_tokens.weight")[ids]
    for n in range(config["num_hidden_layers"]):
        h = norm(x, f"layers.{n}.input_layernorm")
        q, k, v = (linear(h, f"layers.{n}.self_attn.{part}_proj") for part in "qkv")
        q, k, v = (part.reshape(batch, length, -1, size).transpose(0, 2, 1, 3) for part in (q, k, v))
        k = outputs[f"present.{n}.key"] = sym.concatenate([past(f"{n}.key"), sym.rotary(k, cos, sin)], axis=2)
        v = outputs[f"present.{n}.value"] = sym.concatenate([past(f"{n}.value"), v], axis=2)
        h = sym.attention(sym.rotary(q, cos, sin), k, v, causal=True)
        x = x + linear(h.transpose(0, 2, 1, 3).reshape(batch, length, -1), f"layers.{n}.self_attn.o_proj")
        h = norm(x, f"layers.{n}.post_attention_layernorm")
        gate, up = linear(h, f"layers.{n}.mlp.gate_proj"), linear(h, f"layers.{n}.mlp.up_proj")
        x = x + linear(gate * sym.sigmoid(gate) * up, f"layers.{n}.mlp.down_proj")
    return {"logits": linear(norm(x[:, -1] if last_only else x, "norm"), "embed_tokens"), **outputs}


def sampler(logits: td.Symbol, temperature: float, top_p: float) -> td.Symbol:
    """Draw a token for each row, from the fewest likeliest ones that together reach `top_p`."""
    if temperature == 0:
        return logits.argmax(axis=1, keepdims=True)
    best, tokens = sym.topk(logits, CANDIDATES)
    chances = sym.softmax(best / temperature)
    weights = sym.where(sym.cumsum(chances, axis=1) - chances < top_p, chances, 0)
    return sym.take_along_axis(tokens, sym.multinomial(weights, 1), axis=1)


def build(outputs: dict[str, td.Symbol], file: str, weights: str) -> td.Model:
    """Return the model of these outputs, with the parameters of a file in one of the formats."""
    params = {name: td.array(array, np.float32) for name, array in load_file(file).items()}
    model = td.Model(sym.Group(outputs), params)
    return model if weights == "float32" else td.quantize(model, weights)


def reply(stream: td.Stream, ids: list[int], end: int, limit: int) -> Iterator[int]:
    """Yield the tokens that follow `ids`. The stream is left having read all of them, but not the end."""
    (token,) = stream.run(ids=[ids])
    for _ in range(limit):
        if token == end:
            return
        yield token.item()
        (token,) = stream.run(ids=token)


def main() -> None:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt", nargs="?", help="one message (default: each line of the input)")
    parser.add_argument("--weights", choices=["float32", "bfloat16", "int8", "int4"], default="int8")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest token")
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    parser.add_argument("--seed", type=int)
    options = parser.parse_args()
    if not (options.temperature >= 0 and options.top_p > 0):
        parser.error("expected a temperature of at least 0 and a top-p above 0")

    td.random.seed(options.seed)
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    outputs = decoder(config)
    outputs = {"token": sampler(outputs.pop("logits"), options.temperature, options.top_p), **outputs}
    stream = build(outputs, hf_hub_download(REPOSITORY, "model.safetensors"), options.weights).stream()
    before = "<|im_start|>system\nYou are a helpful assistant."
    for message in sys.stdin if options.prompt is None else [options.prompt]:
        text = f"{before}<|im_end|>\n<|im_start|>user\n{message.strip()}<|im_end|>\n<|im_start|>assistant\n"
        pending, before = [], ""
        for token in reply(stream, list(tokenizer.encode(text).ids), config["eos_token_id"], options.tokens):
            pending.append(token)
            if not (piece := tokenizer.decode(pending)).endswith("\ufffd"):  # a character may span tokens
                print(piece, end="", flush=True)
                pending = []
        print()


if __name__ == "__main__":
    main()
