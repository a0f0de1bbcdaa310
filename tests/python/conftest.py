import sys

import pytest

pytest.register_assert_rewrite("op_support", "reference", "torch_support")


@pytest.fixture(autouse=True)
def seed_torch():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)
