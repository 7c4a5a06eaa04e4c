import importlib

import pytest

from treadle.kernels import target

targets = importlib.import_module("treadle.kernels.jit.target")


@pytest.fixture(params=[(32, 16), (64, 32)], ids=["256 bits", "512 bits"])
def either_width(request, monkeypatch):
    """Any processor runs the tiles of a wider unit, in its own instructions."""
    width, registers = request.param
    wide = target()._replace(width=width, registers=registers)
    monkeypatch.setattr(targets, "_target", lambda choice: wide)
