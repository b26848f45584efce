import pytest
from bare_runs import Runner


@pytest.fixture(scope="session")
def runner(tmp_path_factory):
    runner = Runner(tmp_path_factory.mktemp("libraries"))
    yield runner
    runner.close()
