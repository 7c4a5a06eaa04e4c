"""Find the sentences closest in meaning to a question, with all-MiniLM-L6-v2 read from its ONNX file.

Needs the `examples` extra. The first run downloads the model (90 MB) from Hugging Face. Pooling is added to
the loaded graph, so it is compiled and planned together with the model.

    python examples/sentence_search.py ["a question" ...] [--corpus lines.txt] [--top 3]
"""

import argparse
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import CompiledTokenizer, Padding, Tokenizer, Truncation
from tqdm import tqdm

import treadle as td

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
BATCH = 32
SENTENCES = [
    "Knead the dough for ten minutes, then leave it to rise.",
    "The night train to Vienna leaves from platform four.",
    "A mutex lets only one thread at a time touch shared data.",
    "Tomato plants want full sun and deep, regular watering.",
    "The central bank raised interest rates to slow inflation.",
    "Whales find each other by songs that carry for many miles.",
    "Patch the inner tube, then pump the tyre back up.",
    "The moon's pull on the oceans causes the tides.",
]
QUESTIONS = ["How do I make bread?", "My bicycle has a puncture", "avoiding race conditions"]


def with_pooling(encoder: td.Model) -> td.Model:
    """Return a model of unit vectors, one a sentence: the direction of the mean of its tokens."""
    mask = td.sym.Variable("attention_mask", dtype="int64").astype("float32")
    total = (encoder.symbol["last_hidden_state"] * mask[:, :, None]).sum(axis=1)
    return td.Model(total / td.sym.norm(total, axis=1, keepdims=True), encoder.params)


def embed(model: td.Model, tokenizer: CompiledTokenizer, texts: list[str]) -> np.ndarray:
    vectors = []
    for start in tqdm(range(0, len(texts), BATCH), unit="batch", delay=1, disable=None):
        batch = tokenizer.encode_batch(texts[start : start + BATCH])
        vectors += model.run(
            input_ids=np.array([text.ids for text in batch]),
            attention_mask=np.array([text.attention_mask for text in batch]),
            token_type_ids=np.array([text.type_ids for text in batch]),
        )
    return np.concatenate(vectors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--corpus", type=Path, help="a UTF-8 file to search, one sentence a line")
    parser.add_argument("--top", type=int, default=2, help="sentences to show for each question")
    options = parser.parse_args()
    try:
        lines = options.corpus.read_text(encoding="utf-8-sig").splitlines() if options.corpus else SENTENCES
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.corpus} as UTF-8 text: {error}")
    sentences = [line.strip() for line in lines if line.strip()]
    if not sentences:
        parser.error(f"{options.corpus} holds no sentences")

    model = with_pooling(td.load(hf_hub_download(REPOSITORY, "onnx/model.onnx")))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.truncation = Truncation(256)
    tokenizer.padding = Padding()  # to the longest of each batch
    compiled = tokenizer.compile()

    similarities = embed(model, compiled, options.questions) @ embed(model, compiled, sentences).T
    for question, scores in zip(options.questions, similarities, strict=True):
        print(question)
        for index in np.argsort(-scores)[: options.top]:
            print(f"  {scores[index]:5.2f}  {sentences[index]}")


if __name__ == "__main__":
    main()
