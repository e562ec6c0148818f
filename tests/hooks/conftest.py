from tests.capture.conftest import observe, record  # noqa: F401 - fixtures
