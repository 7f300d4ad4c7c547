"""The two decorators for compiled code, and the disk cache behind them.

Kernels never allocate: the Python function beside each one does. That lets them run without
numba's reference counting, which is slow in inner loops and slow to compile.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numba
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock

from distpack.kernels.cache import get_cache_directory

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_compilation_callbacks: list[Callable[[], None]] = []


@contextmanager
def on_compilation(callback: Callable[[], None]) -> Iterator[None]:
    """Within this context, call `callback` before this process compiles or waits for a kernel."""
    _compilation_callbacks.append(callback)
    try:
        yield
    finally:
        _compilation_callbacks.remove(callback)


class _CacheLocator(caching.InTreeCacheLocator):
    """Keys the cache on the whole package. numba's own key is the kernel's source file alone."""

    def get_cache_path(self) -> str:
        return str(get_cache_directory())

    def get_source_stamp(self) -> str:
        return get_cache_directory().name

    def ensure_cache_path(self) -> None:
        """Do nothing: `get_cache_directory` has created it."""


class _CacheImplementation(caching.CompileResultCacheImpl):
    _locator_classes = [_CacheLocator]


@cache
def _get_compiler_lock() -> Any:
    from filelock import FileLock

    return FileLock(get_cache_directory() / "compiler.lock")


class _KernelCache(caching.FunctionCache):
    """Lets one process compile while the user's other processes wait for its result."""

    _impl_class = _CacheImplementation
    exit_stack: ExitStack  # unwound when the current `compile` call returns or raises

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base class first imports all of numba's compiler, which cached code does not need.
        if overload := self._load_overload(sig, target_context):
            return overload
        for callback in _compilation_callbacks:
            callback()
        self.exit_stack.enter_context(_get_compiler_lock())
        return super().load_overload(sig, target_context)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, on its first call with each signature."""
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher._cache = kernel_cache = _KernelCache(function)
    # No kernel takes a third-party type, so a cached one need not import numba's extensions.
    dispatcher._compilation_chain_init_hook = lambda: None
    compile_signature = dispatcher.compile

    def compile_and_release_lock(signature: Any) -> Any:
        with global_compiler_lock, ExitStack() as kernel_cache.exit_stack:
            return compile_signature(signature)

    dispatcher.compile = compile_and_release_lock
    return dispatcher


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)
