"""General ops beyond the core set, most of which model files ask for."""

from . import _late, _late_windows  # noqa: F401 - they define ops

__all__: list[str] = []
