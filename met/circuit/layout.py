"""How GPUs share a model."""

from msgspec import Struct

from met.errors import MetError

NARROW_EXPERT_GPUS = 8


class Layout(Struct, frozen=True):
    """`moe_tp` x `moe_ep` covers the same `tp` x `dp` GPUs; both are 1 in a dense model."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    moe_tp: int = 1
    moe_ep: int = 1

    @property
    def gpus(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def wide_experts(self) -> bool:
        """Past eight GPUs, tokens are taken to travel to their own experts alone, as in DeepEP."""
        return self.dp > 1 and self.moe_ep > NARROW_EXPERT_GPUS

    @property
    def flags(self) -> str:
        sizes = {"tp": self.tp, "pp": self.pp, "dp": self.dp}
        words = [f"--{name} {size}" for name, size in sizes.items() if size > 1 or name == "tp"]
        return " ".join([*words, "--expert-parallel"] if self.moe_ep > 1 else words)


class LayoutRefused(MetError):
    """The model does not split this way."""

    def __init__(self, cause: str, fix: str = "choose another layout") -> None:
        super().__init__(cause, fix=fix)


def make_layout(tp: int, pp: int, dp: int, *, has_experts: bool, expert_parallel: bool) -> Layout:
    """As in vLLM, experts span the tensor and data ranks. Each is either kept whole or cut."""
    spread = tp * dp if has_experts else 1
    return Layout(tp, pp, dp, *((1, spread) if expert_parallel else (spread, 1)))


def stage_layers(depth: int, pp: int) -> list[range]:
    """Each pipeline stage's layers. As in vLLM, spare ones go to the stages before the last."""
    least, spare = divmod(depth, pp)
    stages, start = [], 0
    for stage in range(pp):
        size = least + 1 if pp - 1 - spare <= stage < pp - 1 else least
        stages.append(range(start, start + size))
        start += size
    return stages
