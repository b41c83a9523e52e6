import os

import psutil
import pytest
from hypothesis import settings

import fastnlp_ds  # noqa: F401
from tests.support.pool import Pool

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"ranks", "script"} & set(item.fixturenames):
            item.add_marker(pytest.mark.deepspeed)


@pytest.fixture(scope="session")
def _pool():
    pool = Pool()
    pool.start()
    return pool


@pytest.fixture(scope="session")
def _nvme_problem():
    """Builds the NVMe operators, outside any test's time limit."""
    from fastnlp_ds.runtime import nvme

    try:
        nvme.load_operators()
    except RuntimeError as error:
        return str(error)
    return None


def _need_nvme_if(request, needed):
    if needed and (problem := request.getfixturevalue("_nvme_problem")):
        (pytest.fail if os.environ.get("FASTNLP_DS_REQUIRE_NVME") else pytest.skip)(problem)


@pytest.fixture
def ranks(request, _pool):
    _pool.need_nvme_if = lambda needed: _need_nvme_if(request, needed)
    _pool.need_nvme_if("nvme" in request.node.name)
    return _pool


@pytest.fixture
def script(request, tmp_path):
    from tests.support.scripts import Scripts

    _need_nvme_if(request, "nvme" in request.node.name)
    scripts = Scripts(tmp_path)
    yield scripts
    scripts.close()


@pytest.fixture(autouse=True)
def _no_ranks_in_the_test_process():
    before = len(psutil.Process().children())
    yield
    assert "WORLD_SIZE" not in os.environ
    assert len(psutil.Process().children()) <= before + 2  # the pool's parent, and multiprocessing's tracker
