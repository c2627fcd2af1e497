from tests.support.drafters import default_readings  # noqa: F401
