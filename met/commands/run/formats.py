"""Turn `--weights` and `--activations` into a plan's program, and say what that assumes."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from met.checkpoint.model import Model, Module
from met.circuit.overrides import Override, usual_scheme, with_recipe, with_weights
from met.circuit.schemes import assign_schemes
from met.engines.settings import Settings
from met.executor.program import Program, arithmetic, lower
from met.executor.runner import refuse_format
from met.formats import Execution, Scheme, parse_format
from met.hardware.device import Device
from met.planner.plan import NO_FORMAT, Plan, Site, step_of
from met.workspace import Workspace


class Formats(Struct, frozen=True):
    """The formats that the user asks to try. An empty field leaves the checkpoint as it is."""

    weights: str = ""
    activations: str = ""
    recipe: tuple[Override, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.weights or self.activations or self.recipe)

    @property
    def name(self) -> str:
        inputs = self.activations and f"{self.activations} activations"
        words = filter(None, ("recipe" if self.recipe else self.weights, inputs))
        return " with ".join(words) or "as stored"

    @property
    def weight_float(self) -> str:
        """The 16-bit type that every matrix is rounded to, if `weights` is one."""
        name = self.weights.strip().lower()
        return name if name in ("bf16", "fp16") else ""

    @property
    def quantised_input(self) -> str:
        quantised = self.activations and parse_format(self.activations).quantised
        return usual_scheme("bf16", self.activations).activation if quantised else ""

    @property
    def value_float(self) -> str:
        """The type that every op's result is rounded to, if `activations` is not quantised."""
        plain = self.activations and not self.quantised_input
        return str(parse_format(self.activations)) if plain else ""


class Products(Struct, frozen=True):
    """Matrix products that were all done one way."""

    weight_format: str
    activation_format: str
    execution: Execution
    kernel: str | None
    count: int


class Prepared(Struct, frozen=True):
    formats: Formats
    program: Program
    products: tuple[Products, ...]
    notes: tuple[str, ...]


def prepare(
    workspace: Workspace, model: Model, device: Device, engine: str, formats: Formats, rows: int
) -> Prepared:
    """The program of the plan for a prefill of `rows` tokens."""
    deployment = workspace.deploy(_changed(model, formats), device, Settings(engine=engine))
    prefill = deployment.plan("prefill", step_of("prefill", rows, rows))
    decode = deployment.plan("decode", step_of("decode", 1, rows + 1))
    program = replace(lower(prefill, formats.quantised_input), rounds=bool(formats.value_float))
    counts: Counter[Products] = Counter()
    for site in _products(prefill):
        execution, input_format = arithmetic(site, formats.quantised_input)
        for format in filter(None, (site.weight_format, input_format)):
            refuse_format(format)
        own = program.circuit.model.dtype
        key = Products(site.weight_format, input_format or own, execution, site.choice.kernel, 0)
        counts[key] += site.block.count
    products = tuple(replace(key, count=count) for key, count in counts.items())
    notes = tuple(dict.fromkeys(_notes(prefill, decode, formats)))
    return Prepared(formats, program, products, notes)


def _changed(model: Model, formats: Formats) -> Model:
    def with_input(module: Module) -> Scheme | None:
        if module.scheme is None:
            return None
        wanted = usual_scheme(module.scheme.weight, formats.activations)
        return replace(module.scheme, activation=wanted.activation, static=wanted.static)

    if formats.recipe:
        model = with_recipe(model, formats.recipe)
    if formats.weights:
        model = with_weights(model, formats.weights, formats.activations)
    elif formats.activations:
        model = assign_schemes(model, with_input)
    dtype = formats.value_float or formats.weight_float
    return replace(model, dtype=dtype) if dtype else model


def _products(plan: Plan) -> list[Site]:
    return [site for site in plan.sites if site.weight_format != NO_FORMAT]


def _notes(prefill: Plan, decode: Plan, formats: Formats) -> Iterator[str]:
    for site, later in zip(_products(prefill), _products(decode), strict=True):
        yield from _site_notes(site, prefill.device.id, formats)
        if arithmetic(site) != arithmetic(later):
            yield f"Every step used the prefill's arithmetic, not that of {later.choice.kernel}."
    if parse_format(cache := prefill.circuit.kv_format).quantised:
        yield f"The cache is {cache} with a scale of 1; any stored scales were not used."
    if formats.recipe or (formats.weights and not formats.weight_float):
        yield "Rounding is to nearest, with no calibration; a calibrated checkpoint may do better."


def _site_notes(site: Site, device: str, formats: Formats) -> Iterator[str]:
    execution, input_format = arithmetic(site, formats.quantised_input)
    if site.choice.kernel is None:
        yield f"Some products ran as {execution}, the best {device} could do: {site.choice.why}."
    elif execution == "weight_only" and site.device_execution != execution:
        yield (
            f"{site.choice.kernel} is weight-only, so it quantised no activations; "
            f"with another --engine, {device} could do {site.device_execution}."
        )
    elif execution == "weight_only" and formats.quantised_input:
        yield f"{site.choice.kernel} is weight-only, so it quantised no activations."
    if input_format and not parse_format(site.weight_format).quantised:
        yield "No kernel quantises the input of a 16-bit matrix; this run did, as asked."
