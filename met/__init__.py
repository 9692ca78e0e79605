"""Plan a model on an accelerator without the accelerator.

`check`, `diagnose`, `plan`, `estimate`, `search` and `MetError` are the only public names.
"""

from typing import TYPE_CHECKING, Any

from met.errors import MetError

if TYPE_CHECKING:
    from met.api import check, diagnose, estimate, plan, search

__all__ = ["MetError", "check", "diagnose", "estimate", "plan", "search"]


def __getattr__(name: str) -> Any:
    # Imported on first use, as every command starts by importing this package.
    if name in __all__:
        from met import api

        return getattr(api, name)
    raise AttributeError(f"module 'met' has no attribute {name!r}")
