import gc
import sys

import pytest

pytest.register_assert_rewrite("op_support", "reference", "torch_support")
gc.set_threshold(100_000)  # torch has so many objects that collecting would take a tenth of the time


@pytest.fixture(autouse=True)
def seed_torch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
