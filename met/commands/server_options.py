"""The flags that describe a server, shared by `plan`, `estimate` and `search`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

from met.engines.settings import Settings, parse_count

SERVER = "The server's settings"
STEP = "The step shown"
LOAD = "The load"
SEARCH = "The search"


def _read_count(text: str | int) -> int:
    try:
        return parse_count(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def option(*flags: str, help: str, metavar: str | None = None, panel: str = SERVER) -> Any:
    return typer.Option(*flags, help=help, metavar=metavar, rich_help_panel=panel)


def count_option(*flags: str, help: str, panel: str = SERVER) -> Any:
    return typer.Option(*flags, parser=_read_count, metavar="N", help=help, rich_help_panel=panel)


_OPTIONS: dict[str, Any] = {
    "engine": Annotated[str, option("--engine", metavar="NAME", help="NAME or NAME@VERSION.")],
    "precision": Annotated[
        Literal["declared", "recipe"],
        option("--precision", help="The checkpoint's formats, or the tree's recipe for it."),
    ],
    "weights": Annotated[
        str | None, option("--weights", metavar="FORMAT", help="A what-if: fp8, or experts=nvfp4.")
    ],
    "tp": Annotated[
        int, count_option("--tp", "--tensor-parallel-size", help="Tensor-parallel GPUs.")
    ],
    "pp": Annotated[int, count_option("--pp", "--pipeline-parallel-size", help="Pipeline stages.")],
    "dp": Annotated[int, count_option("--dp", "--data-parallel-size", help="Data-parallel ranks.")],
    "expert_parallel": Annotated[
        bool,
        option("--expert-parallel", "--enable-expert-parallel", help="Keep each expert whole."),
    ],
    "kv_dtype": Annotated[
        str, option("--kv-dtype", "--kv-cache-dtype", metavar="TYPE", help="auto, bf16 or fp8.")
    ],
    "gpu_memory_utilization": Annotated[
        float | None,
        option("--gpu-memory-utilization", metavar="F", help="The share of memory to use."),
    ],
    "max_model_len": Annotated[
        int | None, count_option("--max-model-len", help="The longest request; 32k and 32K work.")
    ],
    "max_num_seqs": Annotated[
        int | None, count_option("--max-num-seqs", help="Sequences in a step.")
    ],
    "max_num_batched_tokens": Annotated[
        int | None, count_option("--max-num-batched-tokens", help="Tokens in a step.")
    ],
    "offload_gib": Annotated[
        float,
        option("--offload-gib", "--cpu-offload-gb", metavar="F", help="Weights kept on the host."),
    ],
    "linear_backend": Annotated[
        str | None, option("--linear-backend", metavar="K", help="Force the linear kernel.")
    ],
    "moe_backend": Annotated[
        str | None, option("--moe-backend", metavar="K", help="Force the experts' kernel.")
    ],
    "attention_backend": Annotated[
        str | None, option("--attention-backend", metavar="K", help="Force the attention kernel.")
    ],
    "enforce_eager": Annotated[bool, option("--enforce-eager", help="Capture no CUDA graphs.")],
}


def takes_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `settings` parameter with the flags that make one."""

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _OPTIONS}
        command(settings=Settings(**given), **arguments)

    keyword, usual = inspect.Parameter.KEYWORD_ONLY, Settings()
    own = inspect.signature(command).parameters.values()
    parameters = [each.replace(kind=keyword) for each in own if each.name != "settings"] + [
        inspect.Parameter(name, keyword, default=getattr(usual, name), annotation=annotation)
        for name, annotation in _OPTIONS.items()
    ]
    with_flags.__dict__["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_flags
