"""The engine from coroutines. Awaiting works under trio and asyncio; scopes need trio."""

from treadle.engine.aio import Scope, open_scope, push, wait_for_all, wait_for_var

__all__ = ["Scope", "open_scope", "push", "wait_for_all", "wait_for_var"]
