import gc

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


@pytest.fixture(autouse=True)
def passes_enabled(monkeypatch):
    monkeypatch.delenv("JAXPASSES_DISABLE", raising=False)
