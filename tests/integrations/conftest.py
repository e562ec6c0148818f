import os
from unittest import mock

import pytest

pytest.register_assert_rewrite("tests.integrations.contract")


@pytest.fixture(autouse=True)
def _environment_as_it_was():
    """Frameworks keep their settings in environment variables."""
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):  # their checkpoints hold objects
        yield
