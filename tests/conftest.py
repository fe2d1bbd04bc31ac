import collections
import gc
import itertools

import jax
import pytest
import quick_compiles  # noqa: F401
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 8)
# JAX keeps all that the tests trace, and the collector would walk through it again and again.
gc.set_threshold(50_000, 20, 100)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    sweeps = collections.defaultdict(itertools.count)
    for item in items:
        if item.get_closest_marker("sweep") and next(sweeps[item.path, item.originalname]) % 3:
            item.add_marker("slow")
    # A long test at the end would leave the other workers idle.
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(autouse=True)
def passes_enabled(monkeypatch):
    monkeypatch.delenv("JAXPASSES_DISABLE", raising=False)
