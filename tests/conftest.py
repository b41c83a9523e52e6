import functools
import operator
import os
import time

import psutil
import pytest
from hypothesis import settings
from torch.utils import backend_registration

from fastnlp_ds import accelerator
from tests.support import cards
from tests.support.pool import NO_CARDS, SIMULATED_NPU, KeptRanks, Pool
from tests.support.scripts import Scripts

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

_ENVIRONMENTS = {"found": {}, "cpu": NO_CARDS, "simulated": SIMULATED_NPU}
_pools, _kept = {}, {}


def pytest_addoption(parser):
    parser.addoption("--simulate-cards", action="store_true", help="run `-m deepspeed` on the simulated NPU")
    parser.addoption("--deadline", type=float, help="skip the tests that would start after this Unix time")


def pytest_runtest_setup(item):
    if (deadline := item.config.getoption("--deadline")) and time.time() > deadline:
        pytest.skip("Not run: the deadline has passed.")


def pytest_report_header(config):
    found = accelerator.detect()
    kind = "simulated NPUs" if config.getoption("--simulate-cards") else f"{found.kind} ({found.num_cards()} card(s))"
    return f"ranks run on: {kind}"


def pytest_sessionfinish():
    for ranks in (*_kept.values(), *(pool.kept for pool in _pools.values())):
        ranks.close()


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Marks as exhaustive the cases of a test that its `core` marker leaves out."""
    items = yield
    if isinstance(items, list) and items and (core := items[0].get_closest_marker("core")):
        names, wanted = core.args
        pick = operator.itemgetter(*[names] if isinstance(names, str) else names)
        cases = [pick(item.callspec.params) for item in items]
        assert all(case in cases for case in wanted), f"{items[0].originalname} lacks a case that `core` names."
        for item in (item for item, case in zip(items, cases, strict=True) if case not in wanted):
            item.add_marker(pytest.mark.exhaustive)
    return items


def pytest_collection_modifyitems(items):
    for item in items:
        if "npu_ranks" in item.fixturenames or "npu_script" in item.fixturenames:
            item.add_marker(pytest.mark.simulated_npu)
        elif {"ranks", "script", "cpu_ranks", "cpu_script"} & set(item.fixturenames):
            item.add_marker(pytest.mark.deepspeed)


@functools.cache
def _nvme_problem():
    """Builds the NVMe operators, outside any test's time limit."""
    from fastnlp_ds.zero import nvme

    try:
        nvme.load_operators(accelerator.detect())
    except RuntimeError as error:
        return str(error)
    return None


def _host(request, name):
    """A host without cards has one kind of ranks, and so one pool."""
    if name == "simulated" or (name == "found" and request.config.getoption("--simulate-cards")):
        if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
            pytest.skip("The simulated NPU is a Python backend, which torch 2.9 lacks.")
        return "simulated"
    return "found" if name == "cpu" and accelerator.detect().on_cpu else name


def _need_nvme_if(host, needed):
    if needed and host == "simulated":
        pytest.skip("On an NPU the NVMe operators compile against CANN.")
    if needed and (problem := _nvme_problem()):
        (pytest.fail if os.environ.get("FASTNLP_DS_REQUIRE_NVME") else pytest.skip)(problem)


def _pool(host):
    if host not in _pools:
        _pools[host] = Pool(_ENVIRONMENTS[host])
    return _pools[host]


def _ranks(request, name):
    host = _host(request, name)
    _need_nvme_if(host, "nvme" in request.node.name)
    pool = _pool(host)
    pool.need_nvme_if = functools.partial(_need_nvme_if, host)
    if request.node.get_closest_marker("cards"):
        return _kept.setdefault(host, KeptRanks(pool, cards.keep_deepspeeds_collectives))
    return pool


def _scripts(request, name, folder):
    host = _host(request, name)
    if host == "found" and accelerator.detect().num_cards() == 1:
        pytest.skip("A script's two ranks need two cards. Hide the one to run it on CPU ranks.")
    forks = getattr(request, "param", "cold") == "warm" and (host != "found" or accelerator.detect().on_cpu)
    scripts = Scripts(folder, _ENVIRONMENTS[host], _pool(host) if forks else None)
    request.addfinalizer(scripts.close)
    return scripts


@pytest.fixture
def ranks(request):
    """Warm ranks on this host's cards, or on its CPU if it has none. Tests marked `cards` share theirs."""
    return _ranks(request, "found")


@pytest.fixture
def cpu_ranks(request):
    return _ranks(request, "cpu")


@pytest.fixture
def npu_ranks(request):
    return _ranks(request, "simulated")


@pytest.fixture
def script(request, tmp_path):
    """Real processes on this host's cards, or on its CPU if it has none."""
    return _scripts(request, "found", tmp_path)


@pytest.fixture
def cpu_script(request, tmp_path):
    return _scripts(request, "cpu", tmp_path)


@pytest.fixture
def npu_script(request, tmp_path):
    return _scripts(request, "simulated", tmp_path)


@pytest.fixture(autouse=True)
def _no_ranks_in_the_test_process():
    before = len(psutil.Process().children()) - len(_pools)
    yield
    assert "WORLD_SIZE" not in os.environ
    assert len(psutil.Process().children()) - len(_pools) <= before + 1  # multiprocessing's tracker
