"""Train a small convolutional network on scikit-learn's handwritten digits. Needs the `examples` extra."""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import treadle as td
from treadle.sym import Variable

BATCH = 64


def network(dropout: float = 0.25) -> td.Symbol:
    x = Variable("images")
    for layer, channels in enumerate((16, 32)):
        x = td.sym.conv2d(x, Variable(f"weight{layer}", (channels, None, 3, 3)), padding=1)
        statistics = [Variable(f"{part}{layer}") for part in ("gamma", "beta", "mean", "var")]
        x = td.sym.relu(td.sym.batch_norm(x, *statistics))
    x = td.sym.dropout(td.sym.flatten(td.sym.max_pool2d(x, 2)), dropout)
    return td.sym.linear(x, Variable("weight2", (10, None)), Variable("bias"))


def initialise(executor: td.Executor, rng: np.random.Generator) -> None:
    for name, array in {**executor.arg_dict, **executor.aux_dict}.items():
        if name.startswith("weight"):
            array[...] = rng.normal(0, (array.shape[0] / array.size) ** 0.5, array.shape)
        elif name.startswith(("gamma", "var")):
            array[...] = 1


def train(images: np.ndarray, labels: np.ndarray, epochs: int, seed: int) -> td.Model:
    logits = network()
    loss = td.sym.cross_entropy(logits, Variable("labels"))
    learned = [name for name in logits.list_arguments() if name != "images"]
    executor = loss.simple_bind(images=(BATCH, 1, 8, 8), grad_req=dict.fromkeys(learned, "write"))
    rng = np.random.default_rng(seed)
    td.random.seed(seed)
    initialise(executor, rng)
    optimizer = td.optim.Adam(executor)
    for epoch in (progress := trange(epochs, unit="epoch")):
        optimizer.lr = 0.005 * (1 - epoch / epochs)
        order = rng.permutation(len(images))
        for start in range(0, len(order), BATCH):
            # None of these three waits, so the next batch is gathered while this one computes.
            batch = order[start : start + BATCH]
            executor.forward(images=images[batch], labels=labels[batch], is_train=True)
            executor.backward()
            optimizer.step()
        progress.set_postfix(loss=executor.outputs[0].item())
    return td.Model(logits, {name: executor.arg_dict[name] for name in learned} | dict(executor.aux_dict))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", metavar="FILE", help="write the trained model to this .safetensors file")
    options = parser.parse_args()

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    seen, held_out, seen_labels, held_out_labels = train_test_split(images, digits.target, random_state=0)
    model = train(seen, seen_labels, options.epochs, options.seed)
    accuracy = (model.run(images=held_out)[0].argmax(axis=1) == held_out_labels).mean()
    print(f"Accuracy on {len(held_out)} held-out digits: {accuracy:.1%}")
    if options.save:
        model.save(options.save)


if __name__ == "__main__":
    main()
