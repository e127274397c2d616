import os
import tempfile
from pathlib import Path

import pytest

# Set before JAX starts. Worker processes and commands under test inherit both.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
_cache = tempfile.TemporaryDirectory(prefix="cifar_jax_tests_")
os.environ.setdefault("CIFAR_JAX_CACHE", _cache.name)


@pytest.fixture(scope="session")
def real_data():
    if "CIFAR_JAX_TEST_DATA" not in os.environ:
        pytest.skip("CIFAR_JAX_TEST_DATA is not set")
    return Path(os.environ["CIFAR_JAX_TEST_DATA"])
