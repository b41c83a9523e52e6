import contextlib
import functools
import os
import tempfile
import zlib

import psutil
import pytest
import torch
from hypothesis import settings
from torch.utils import backend_registration

from fastnlp_ds.devices import accelerator
from tests.support import tiers
from tests.support.pool import NO_CARDS, SIMULATED_NPU, Pool
from tests.support.scripts import Scripts

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

_ENVIRONMENTS = {"found": {}, "cpu": NO_CARDS, "simulated": SIMULATED_NPU}
_pools = {}


def pytest_addoption(parser):
    parser.addoption("--simulate-cards", action="store_true", help="run `-m deepspeed` on the simulated NPU")
    parser.addoption("--collectives", choices=["ours", "deepspeed"], help="those of CPU ranks, in place of half each")


def pytest_configure(config):
    """Has the tests' many processes share a few cores well."""
    torch.set_num_threads(1)
    cache = tempfile.TemporaryDirectory(prefix="fastnlp_ds-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["FASTNLP_DS_CACHE"] = cache.name
    # Or gloo's listening thread preempts the one whose lock it needs, and spins. Child processes inherit this.
    with contextlib.suppress(OSError):  # some sandboxes have one policy only
        before = os.sched_getscheduler(0), os.sched_getparam(0)
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        config.add_cleanup(lambda: os.sched_setscheduler(0, *before))  # `make cards` goes on to its benchmarks


def pytest_report_header(config):
    found = accelerator.detect()
    kind = "simulated NPUs" if config.getoption("--simulate-cards") else f"{found.kind} ({found.num_cards()} card(s))"
    return f"ranks run on: {kind}"


def pytest_sessionfinish():
    for pool in _pools.values():
        pool.kept.close()


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    items = yield
    if isinstance(items, list) and items:
        tiers.assign(items)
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
    from fastnlp_ds.zero.stage3 import nvme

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
    pool.collectives = _collectives(request)
    request.node.add_report_section("setup", "collectives of CPU ranks", pool.collectives)
    return pool.kept if request.node.get_closest_marker("cards") else pool


def _collectives(request):
    """Cards reduce with DeepSpeed's code and CPU ranks with ours, so half the cases, by their names, get each."""
    if request.node.get_closest_marker("cards"):
        return "deepspeed"
    if marker := request.node.get_closest_marker("collectives"):
        return marker.args[0]
    return (
        request.config.getoption("--collectives") or ("ours", "deepspeed")[zlib.crc32(request.node.name.encode()) % 2]
    )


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
