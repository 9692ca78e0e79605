"""Import vLLM's selector modules from an unpacked wheel, with stubs for everything else."""

import re
import sys
from abc import ABCMeta
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType, ModuleType

# The modules whose own code runs.
_REAL = re.compile(
    r"""vllm\.(envs|scalar_type|platforms\.(interface|cuda)
    |utils\.(flashinfer|deep_gemm|math_utils|b12x|humming)
    |vllm_flash_attn\.flash_attn_interface
    |model_executor\.kernels\.linear(\..*)?
    |model_executor\.layers\.fused_moe\.(config|activation|modular_kernel|b12x|(oracle|experts)\..*)
    |model_executor\.layers\.quantization\.utils\..*
    |model_executor\.layers\.attention\.(mla_attention|sparse_mla_attention)
    |v1\.attention\.(backend|selector|backends\..*|ops\.flashmla))""",
    re.VERBOSE,
)


class _StubType(ABCMeta):
    """A stub is a class, so that code can subclass it, call it, index it and decorate with it."""

    def __getattr__(cls, name):
        if name.startswith("__") or not _is_stub(cls):
            raise AttributeError(name)
        setattr(cls, name, stub(f"{cls.__name__}.{name}"))
        return cls.__dict__[name]

    def __call__(cls, *arguments, **keywords):
        if not _is_stub(cls):
            return super().__call__(*arguments, **keywords)
        decorated = len(arguments) == 1 and isinstance(arguments[0], FunctionType | type)
        return arguments[0] if decorated and not _is_stub(arguments[0]) else stub(cls.__name__)

    def register(cls, *arguments, **keywords):
        return stub("register")

    def __getitem__(cls, key):
        return cls

    def __iter__(cls):
        return iter(())

    def __bool__(cls):
        # A stub must never decide a branch in silence.
        if _is_stub(cls):
            raise RuntimeError(f"vLLM branches on {cls.__name__}; give it a value in fake_machine")
        return True


def stub(name):
    return _StubType(name, (), {"_stub": True})


def _is_stub(value):
    return "_stub" in vars(value)


class _StubModule(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, stub(f"{self.__name__}.{name}"))
        return vars(self)[name]


class _Importer:
    def __init__(self, root):
        self.root = root

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in (*sys.stdlib_module_names, "typing_extensions", "org"):
            return None
        folder = self.root.joinpath(*name.split(".")).parent
        if _REAL.fullmatch(name) and (spec := PathFinder.find_spec(name, [str(folder)])):
            return spec
        return ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _StubModule(spec.name)

    def exec_module(self, module):
        pass


def install(root: Path) -> None:
    """From here on, this process can import only the standard library and vLLM."""
    sys.dont_write_bytecode = True
    sys.meta_path.insert(0, _Importer(root))
