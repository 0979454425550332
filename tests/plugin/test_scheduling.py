"""Under xdist, layouts that share a graph run on one worker."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_delegation.plugin.scheduling import LayoutsTogether
from support import LAYOUT_NAMES

FAMILIES = {"permute": "last", "channels_last": "last", "transpose": "transpose"}


def test_workers_get_whole_groups_and_sleep_when_idle(run, pytester, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    code = """
        @marked("ethos-u55-128")
        @pytest.mark.parametrize("size", [4, 5, 6])
        def test_a(delegation, size, request, worker_id):
            delegation.check(Conv(), image())
            assert os.environ["OMP_WAIT_POLICY"] == "PASSIVE"
            with open("workers", "a") as log:
                print(size, request.node.name[:-1].rpartition("-")[2], worker_id, file=log)
        def test_unmarked(): pass
    """
    run(code, "-n2", separately=True).result.assert_outcomes(passed=28)
    rows = [line.split() for line in (pytester.path / "workers").read_text().splitlines()]
    assert len({(size, FAMILIES.get(layout), worker) for size, layout, worker in rows}) == 9
    assert {worker for *_, worker in rows} == {"gw0", "gw1"}


class Worker:
    def __init__(self):
        self.gateway = SimpleNamespace(id="worker")
        self.shutting_down, self.got = False, []

    def send_runtest_some(self, indices):
        assert not self.shutting_down
        self.got += indices

    def shutdown(self):
        self.shutting_down = True


CASES = {f"test[{n}-t-{layout}]": layout for n in range(3) for layout in LAYOUT_NAMES}
IDS = st.lists(st.sampled_from([*CASES, *"abcdef"]), unique=True, min_size=1)


@given(IDS, st.integers(1, 5), st.sampled_from([None, 1]), st.randoms(use_true_random=False))
def test_any_order_is_run_whole_and_once(ids, count, chunk, random):
    options = {"tx": [f"{count}*popen"], "maxschedchunk": chunk}
    config = SimpleNamespace(getvalue=options.get, getoption=options.get)
    cases = SimpleNamespace(payload_for=lambda id: SimpleNamespace(layout=CASES.get(id)))
    scheduler, workers = LayoutsTogether(config, None, cases), [Worker() for _ in range(count)]
    scheduler.log = lambda *words: None
    for worker in workers:
        scheduler.add_node(worker)
        scheduler.add_node_collection(worker, ids)
    scheduler.schedule()
    pending = scheduler.node2pending
    # A worker runs a test only once it knows the next, or that there is none.
    while ready := [w for w in workers if len(pending[w]) > (0 if w.shutting_down else 1)]:
        worker = random.choice(ready)
        scheduler.mark_test_complete(worker, pending[worker][0], random.choice([0, 1]))
    assert scheduler.tests_finished
    assert sorted(index for worker in workers for index in worker.got) == list(range(len(ids)))
    places = {
        (ids[index][:6], FAMILIES.get(CASES[ids[index]]), worker)
        for worker in workers
        for index in worker.got
        if ids[index] in CASES
    }
    assert len(places) == len({place[:2] for place in places})


@pytest.mark.parametrize("dist", ["load", "worksteal"])
def test_a_scheduler_that_the_user_chose_stays(pytester, dist):
    config = pytester.parseconfigure("--tx=popen", f"--dist={dist}")
    scheduler = config.hook.pytest_xdist_make_scheduler(config=config, log=None)
    assert isinstance(scheduler, LayoutsTogether) == (dist == "load")
