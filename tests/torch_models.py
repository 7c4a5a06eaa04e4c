"""Small transformers models with seeded weights, and a decoder whose cache goes in and out as tensors."""

import torch
import transformers
from torch.export import Dim


class Cached(torch.nn.Module):
    """A language model with the inputs and outputs that `Model.stream` pairs by their names."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, past):
        result = self.model(ids, past_key_values=transformers.DynamicCache(past), use_cache=True)
        present = [(layer.keys, layer.values) for layer in result.past_key_values.layers]
        return {"logits": result.logits, "present": present}

    def examples(self):
        """Return example inputs, and the sizes of theirs that change."""
        config = self.model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        cache = torch.zeros(1, heads, 5, config.hidden_size // config.num_attention_heads)
        layers, earlier = config.num_hidden_layers, {2: Dim("earlier")}
        inputs = torch.zeros(1, 3, dtype=torch.int64), [(cache, cache)] * layers
        return inputs, ({1: Dim("length")}, [(earlier, earlier)] * layers)


def seeded(kind, config, **options):
    torch.manual_seed(0)
    return kind(config, **options).eval()


def encoder():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    return seeded(transformers.BertModel, transformers.BertConfig(vocab_size=50, **sizes))


def decoder():
    config = transformers.LlamaConfig(
        vocab_size=128, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4,
        num_key_value_heads=2, tie_word_embeddings=True, initializer_range=0.2,
    )  # fmt: skip
    return seeded(transformers.LlamaForCausalLM, config)


def vision_transformer():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    return seeded(transformers.ViTModel, transformers.ViTConfig(image_size=32, patch_size=8, **sizes))


def convolutional_network():
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic"
    )
    return seeded(transformers.ResNetForImageClassification, config)
