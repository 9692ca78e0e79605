import pytest

from met.cuda.compiler import find_compiler
from met.errors import MetError


@pytest.fixture(scope="session")
def nvcc():
    try:
        return find_compiler()
    except MetError:
        pytest.skip("needs nvcc, on the PATH or from the `cuda` extra")
