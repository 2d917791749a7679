import os

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("TOC_EXAMPLES", "60")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Inductor's caches do not notice a change in an op or in the Python around it.
os.environ["TORCHINDUCTOR_FORCE_DISABLE_CACHES"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
torch.set_num_threads(1)  # The tests run side by side.
torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.deterministic = True


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Tests about threads set their own count, and may fail with it set.


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)], scope="session")
def device(request):
    return request.param


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def need_gpu_memory():
    """Call it with a size in GB, to skip the test unless that much is free."""

    def need(gigabytes):
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
            pytest.skip(f"needs {gigabytes} GB of GPU memory")

    yield need
    torch.cuda.empty_cache()
