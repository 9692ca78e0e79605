"""The half of `tools.oracles.logits` that runs beside torch. It imports nothing of met."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tools.oracles import logits_cases as cases
from tools.oracles.logits_weights import EXPECTED, tensors_of, uneven_matrix, write_checkpoint

_LEAST_MARGIN = 2e-4  # between the best two logits, or rounding could change a greedy token
_DEQUANTISED = {
    "fp8": lambda: transformers.FineGrainedFP8Config(dequantize=True),
    "mxfp4": lambda: transformers.Mxfp4Config(dequantize=True),
    "compressed-tensors": lambda: transformers.CompressedTensorsConfig(run_compressed=False),
}


def _shapes(case, folder):
    config = {
        key: value for key, value in cases.CASES[case].items() if key != "quantization_config"
    }
    (folder / "config.json").write_text(json.dumps(config))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder, save_original_format=case not in cases.STACKED)
    with safe_open(folder / "model.safetensors", "pt") as saved:
        return {name: saved.get_slice(name).get_shape() for name in sorted(saved.keys())}


def _load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    if report["missing_keys"]:
        raise SystemExit(f"{folder} lacks {report['missing_keys']}")
    return model.float()


def _greedy(model, prompt):
    """The logits of every position, each from a pass with no cache, and the tokens they pick."""
    tokens, rows = list(prompt), []
    for _ in range(cases.NEW_TOKENS):
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()
        rows.append(logits[-1:] if rows else logits)
        second, best = np.sort(logits[-1])[-2:]
        if best - second < _LEAST_MARGIN:
            raise SystemExit("two logits nearly tie; change the case")
        tokens.append(int(logits[-1].argmax()))
    return np.concatenate(rows), np.array(tokens[len(prompt) :], np.int32)


def tiny(case):
    config = cases.CASES[case]
    method = config.get("quantization_config", {}).get("quant_method")
    options = {"quantization_config": _DEQUANTISED[method]()} if method else {}
    with tempfile.TemporaryDirectory() as scratch:
        shapes = _shapes(case, Path(scratch))
        folder = write_checkpoint(Path(scratch, case), config, tensors_of(case, shapes))
        logits, tokens = _greedy(_load(folder, **options), cases.PROMPT)
    names = np.frombuffer(json.dumps(shapes).encode(), np.uint8)
    return {"shapes": names, "logits": logits, "tokens": tokens}


def smol():
    tokeniser = AutoTokenizer.from_pretrained(cases.SMOL, cache_dir=cases.HUB_CACHE)
    prompt = tokeniser(cases.SMOL_PROMPT).input_ids
    logits, tokens = _greedy(_load(cases.SMOL, cache_dir=cases.HUB_CACHE), prompt)
    rows, turn = logits[: len(prompt)], [{"role": "user", "content": cases.SMOL_PROMPT}]
    return {
        "prompt": prompt,
        "chat": tokeniser.apply_chat_template(turn, add_generation_prompt=True)["input_ids"],
        "tokens": tokens,
        "text": tokeniser.decode(tokens, skip_special_tokens=True),
        "logits": rows[:, :: cases.SMOL_STRIDE],
        "largest": rows.max(axis=1),
    }


def _nvfp4(x):
    arguments = QuantizationArgs(
        num_bits=4,
        type="float",
        strategy="tensor_group",
        group_size=16,
        scale_dtype=torch.float8_e4m3fn,
    )
    rows, overall = x.reshape(-1, x.shape[-1]), generate_gparam(x.min(), x.max())
    groups = rows.unflatten(1, (-1, 16))
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, overall)
    return fake_quantize(rows, scale, zero, arguments, global_scale=overall).reshape(x.shape)


def quality():
    """SmolLM2 with NVFP4 weights and inputs, in one layer at a time and then in all of them."""
    tokeniser = AutoTokenizer.from_pretrained(cases.SMOL, cache_dir=cases.HUB_CACHE)
    tokens = torch.tensor([tokeniser(cases.PROSE.read_text()).input_ids[: cases.PROSE_TOKENS]])
    model = _load(cases.SMOL, cache_dir=cases.HUB_CACHE)

    def quantised(layers):
        def product(linear, inputs, _):
            return _nvfp4(inputs[0]) @ _nvfp4(linear.weight).T

        linears = [one for one in layers.modules() if isinstance(one, torch.nn.Linear)]
        hooks = [linear.register_forward_hook(product) for linear in linears]
        output = model(tokens, labels=tokens)
        for hook in hooks:
            hook.remove()
        return output.logits[0].double().log_softmax(-1), output.loss.exp().item()

    reference, reference_perplexity = quantised(torch.nn.Module())
    whole, perplexity = quantised(model.model.layers)

    def kl(changed):
        return (reference.exp() * (reference - changed)).sum(-1).mean().item()

    return {
        "reference_perplexity": reference_perplexity,
        "perplexity": perplexity,
        "kl": kl(whole),
        "layer_kls": [kl(quantised(layer)[0]) for layer in model.model.layers],
    }


def quantisers():
    """What compressed-tensors rounds one matrix to. Its integers and MX use other scales."""
    x = torch.tensor(uneven_matrix())
    fp8, fp4 = {"num_bits": 8, "type": "float"}, {"num_bits": 4, "type": "float"}
    nvfp4 = {"group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    formats = {
        "fp8/tensor": (fp8, "tensor", {}, x.reshape(1, -1)),
        "fp8/channel": (fp8, "channel", {}, x[:, None]),
        "fp8/g32": (fp8, "group", {"group_size": 32}, x.reshape(8, 2, 32)),
        "fp8/block4": (
            fp8,
            "block",
            {"block_structure": [4, 4]},
            x.reshape(2, 4, 16, 4).transpose(1, 2).reshape(2, 16, 16),
        ),
        "nvfp4/g16": (fp4, "tensor_group", nvfp4, x.reshape(8, 4, 16)),
    }
    found = {}
    for name, (element, strategy, more, groups) in formats.items():
        arguments = QuantizationArgs(**element, strategy=strategy, **more)
        overall = generate_gparam(x.min(), x.max()) if element is fp4 else None
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, overall)
        found[name] = fake_quantize(x, scale, zero, arguments, global_scale=overall).numpy()
    return found


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    others = {"smol": smol, "quality": quality, "quantisers": quantisers}
    EXPECTED.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[1:] or [*cases.CASES, *others]:
        print(name, file=sys.stderr)
        values = others[name]() if name in others else tiny(name)
        np.savez_compressed(EXPECTED / f"{name}.npz", **values)
