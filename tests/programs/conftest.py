from tests.runtime.conftest import journal, postgres, postgres_url  # noqa: F401
from tests.workflows.conftest import reset_clock, runtime  # noqa: F401
