"""MXNet as a contestant. Run this with an interpreter that has MXNet 1.9.1, which needs NumPy below 1.24.

    python mxnet_peer.py export resnet18_v1 FOLDER    writes FOLDER/resnet18_v1-symbol.json and -0000.params
    python mxnet_peer.py serve FOLDER/resnet18_v1 INPUT.npy OUTPUT.npy

`serve` fuses the network with MXNet's oneDNN backend, saves its result for the input, and prints "ready".
Then, for each line on stdin, it runs once and prints the seconds that took, from NumPy array to NumPy
array. If the line is a number, it runs for that many seconds and prints each run's time on one line.
Set OMP_NUM_THREADS to choose its threads.
"""

import argparse
import sys
import time
from pathlib import Path

import mxnet as mx
import numpy as np


def randomise(parameters, seed):
    """Draw weights that keep activations near unit size, and statistics that make batch norm do something."""
    random = np.random.default_rng(seed)
    for name, parameter in parameters.items():
        shape = parameter.shape
        if name.endswith("weight"):
            values = random.standard_normal(shape, np.float32) * np.sqrt(2 / np.prod(shape[1:]))
        elif name.endswith("gamma"):
            values = random.uniform(0.5, 1.0, shape)
        elif name.endswith("running_var"):
            values = random.uniform(0.7, 1.5, shape)
        else:
            values = random.normal(0, 0.1, shape)
        parameter.set_data(mx.nd.array(values))


def export(name, folder, seed=0):
    """Write a network of Gluon's zoo, and return its files' prefix."""
    network = mx.gluon.model_zoo.vision.get_model(name)
    size = 299 if name.startswith("inception") else 224
    network.initialize(mx.init.Zero())
    network.hybridize()
    network(mx.nd.zeros((1, 3, size, size)))  # settles the shapes and the graph
    randomise(network.collect_params(), seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    network.export(str(Path(folder, name)))
    return str(Path(folder, name))


def predictor(prefix, shape):
    """Return a function from a NumPy batch to the network's NumPy result."""
    symbol, arguments, states = mx.model.load_checkpoint(prefix, 0)
    executor = symbol.get_backend_symbol("MKLDNN").simple_bind(mx.cpu(), grad_req="null", data=shape)
    executor.copy_params_from(arguments, states)
    return lambda batch: executor.forward(is_train=False, data=batch)[0].asnumpy()


def serve(prefix, source, target):
    batch = np.load(source)
    predict = predictor(prefix, batch.shape)
    np.save(target, predict(batch))
    print("ready", flush=True)
    for line in sys.stdin:
        times, end = [], time.perf_counter() + float(line.strip() or 0)
        while not times or time.perf_counter() < end:
            start = time.perf_counter()
            predict(batch)
            times.append(time.perf_counter() - start)
        print(*times, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for function, names in ((export, "name folder"), (serve, "prefix source target")):
        command = commands.add_parser(function.__name__)
        command.set_defaults(function=function)
        for argument in names.split():
            command.add_argument(argument)
    options = vars(parser.parse_args())
    options.pop("function")(**options)
