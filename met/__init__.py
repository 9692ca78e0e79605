"""Plan a model on an accelerator without the accelerator.

`check`, `diagnose`, `plan`, `estimate`, `search`, `to_dict` and `MetError` alone are public.
"""

from typing import TYPE_CHECKING, Any

from met.errors import MetError

if TYPE_CHECKING:
    from met.api import check, diagnose, estimate, plan, search, to_dict

__all__ = ["MetError", "check", "diagnose", "estimate", "plan", "search", "to_dict"]


def __getattr__(name: str) -> Any:
    # Imported on first use, as every command starts by importing this package.
    if name in __all__:
        from met import api

        return getattr(api, name)
    raise AttributeError(f"module 'met' has no attribute {name!r}")
