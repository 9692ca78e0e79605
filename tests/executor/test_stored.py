"""The layouts that transformers cannot load on a CPU. test_runner.py covers those that it can."""

import numpy as np
import pytest

from met.checkpoint.source import open_folder
from met.errors import MetError
from met.executor.quantise import dequantise
from met.executor.tensors import TensorFiles
from met.executor.weights import read_matrix
from met.formats import Scheme
from tools.oracles.logits_weights import write_safetensors


@pytest.fixture
def read(tmp_path):
    def matrix(shape, scheme, **tensors):
        write_safetensors(tmp_path / "w", {f"m.{name}": data for name, data in tensors.items()})
        return read_matrix(TensorFiles(open_folder(tmp_path), ["w"]), "m", shape, scheme)

    return matrix


def words(*rows):
    return "I32", np.array(rows, "<u4")


def floats(values):
    return "F32", np.array(values, np.float32)


# vLLM's `gptq_pack` packs 0 to 7 as 0x76543210, and its `awq_pack` as 0x75316420.
def test_gptq_packs_each_output_down_a_column_around_eight(read):
    matrix = read(
        (2, 8),
        Scheme("int4/g4", "bf16", "gptq"),
        qweight=words([0x76543210, 0x8888888F]),
        scales=floats([[1, 10], [2, 20]]),
    )
    assert dequantise(matrix).tolist() == [[-8, -7, -6, -5, -8, -6, -4, -2], [70, *[0] * 7]]


def test_awq_interleaves_outputs_and_has_zero_points(read):
    matrix = read(
        (8, 2),
        Scheme("int4/g2", "bf16", "awq", zero_points=True),
        qweight=words([0x75316420], [0xFFFFFFFF]),
        qzeros=words([0x00030000]),
        scales=floats([[1] * 7 + [2]]),
    )
    assert dequantise(matrix).T.tolist() == [[0, -2, 2, 3, 4, 5, 6, 14], [15, 12, *[15] * 5, 30]]


def test_modelopt_stores_the_reciprocals_of_compressed_tensors_scales(read):
    codes = "U8", np.array([[0x21, 0xF7, *[0] * 6]], np.uint8)  # 0.5, 1, 6, -6
    common = {"weight_scale": ("F8_E4M3", np.array([[0x40]], np.uint8))}  # 2
    scheme = Scheme("nvfp4/g16", "nvfp4/g16", "modelopt")
    modelopt = {"weight": codes, "weight_scale_2": floats(0.25), "input_scale": floats(4)}
    compressed = {
        "weight_packed": codes,
        "weight_global_scale": floats([4]),
        "input_global_scale": floats([0.25]),
    }
    for tensors in (modelopt, compressed):
        matrix = read((1, 16), scheme, **common, **tensors)
        assert (dequantise(matrix)[0, :4].tolist(), matrix.input_scale) == ([0.25, 0.5, 3, -3], 4)
    with pytest.raises(MetError, match=r"m\.weight_scale_2: is missing"):
        read((1, 16), scheme, **common, weight=codes)
    with pytest.raises(MetError, match="not a positive, finite scale"):
        read((1, 16), scheme, **common, weight=codes, weight_global_scale=floats(0))
