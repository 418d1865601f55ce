"""Layouts, exchanges and storage of blocks, against whole arrays. Parts are run here, whatever their homes."""

import pickle
import zlib
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qmc_dask import FitError, StorageError, Variational, fit, synthetic
from qmc_dask.errors import StorageOutage, WorkLost
from qmc_dask.parallel import memory, patience, storing
from qmc_dask.parallel.blocks import Blocks
from qmc_dask.parallel.exchange import Exchange, recut
from qmc_dask.parallel.layouts import Home, Layout
from qmc_dask.parallel.parcels import Parcel
from qmc_dask.parallel.runners import Runner
from qmc_dask.solvers.planning import HEADROOM, Planner
from qmc_dask.store.checksums import Checksum
from qmc_dask.store.groups import Draft

HEIGHT = 150
HERE = Runner(2)


@st.composite
def layouts(draw):
    """With empty blocks, several blocks in a slot, and workers of any size."""
    ends = [0, *sorted(draw(st.lists(st.integers(0, HEIGHT), max_size=24))), HEIGHT]
    each = draw(st.integers(1, 3))
    bounds = [ends[k : k + each + 1] for k in range(0, len(ends) - 1, each)]
    threads = draw(st.lists(st.integers(1, 7), min_size=1, max_size=12))
    return Layout.of(bounds, [Home(f"worker {k}", n) for k, n in enumerate(threads)], draw(st.booleans()))


def on_one_home(layout):
    return Layout.of([ends for part in layout.parts for ends in part.slots.values()], HERE.homes())


def values(width=3):
    rng = np.random.default_rng(0)
    return (rng.normal(size=(HEIGHT, width)) * rng.lognormal(0, 3, (HEIGHT, 1))).astype(np.float32)


@given(layouts())
def test_a_total_does_not_depend_on_who_has_the_slots(layout):
    totals = [storing.spread(HERE, x, values()).sum(np.sum, 0) for x in (layout, on_one_home(layout))]
    np.testing.assert_array_equal(*totals)
    np.testing.assert_allclose(totals[0], values().sum(axis=0), rtol=1e-3)


@pytest.mark.parametrize("threads", [1, 2, 16, 64])
def test_a_worker_has_one_task_however_many_threads(threads):
    bounds = [list(ends) for ends in pairwise(range(5 * threads + 1))]
    assert len(Layout.of(bounds, [Home(str(k), threads) for k in range(5)]).parts) == 5


@given(layouts(), layouts(), st.sampled_from([0.0, 0.05, 0.6, 1.0]))
def test_an_exchange_pulls_and_pushes_what_is_touched(own, other, share):
    def touched(span):
        return np.flatnonzero(np.random.default_rng([span.start, span.stop]).random(HEIGHT) < share).astype(np.uint32)

    def pushed(layout):
        exchange = Exchange(Blocks.of_spans(HERE, layout).map(touched), other, touches_all=False)
        pulled = exchange.pull(storing.spread(HERE, other, values()))
        kept, sums, total = exchange.push(pulled.view(lambda x, span: (x, x * len(span), len(x)), pulled.spans))
        return kept.collect(), sums.joined(), total.first()()

    (kept, sums, total), expected = pushed(own), np.zeros_like(values())
    for span, lines in zip(Blocks.of_spans(HERE, own).collect(), kept, strict=True):
        np.testing.assert_array_equal(lines, values()[touched(span)])
        expected[touched(span)] += lines * len(span)
    np.testing.assert_allclose(sums, expected, rtol=1e-5)
    np.testing.assert_array_equal(sums, pushed(on_one_home(own))[1])
    assert total == sum(map(len, kept))


@given(layouts(), layouts())
def test_a_small_side_reaches_every_block_whole(own, other):
    exchange = Exchange.with_all(Blocks.of_spans(HERE, own), other)
    for lines in exchange.pull(storing.spread(HERE, other, values())).collect():
        np.testing.assert_array_equal(lines, values())


@given(layouts(), layouts())
def test_blocks_are_cut_anew_and_extended(old, new):
    blocks = recut(storing.spread(HERE, old, values()), new)
    assert [len(x) for x in blocks] == [len(span) for span in blocks.spans.collect()]
    np.testing.assert_array_equal(blocks.kept().appended(7).joined(), np.vstack([values(), [7, 7, 7]]))


@given(st.lists(st.binary(max_size=3000), max_size=5))
def test_checksums_add_up(runs):
    total = sum((Checksum.of(np.frombuffer(run, np.uint8)) for run in runs), Checksum())
    assert total.crc32 == zlib.crc32(b"".join(runs))


@pytest.mark.parametrize("tasks_see", [True, False])
@pytest.mark.parametrize("width", [0, 3])
def test_blocks_are_stored_as_one_array(large, tmp_path, monkeypatch, tasks_see, width):
    monkeypatch.setattr(Runner, "sees", lambda *_, **__: tasks_see)
    layout = Layout.of([[0, 7, 7], [7, 100], [100, 101, HEIGHT]], [Home("a", 1), Home("b", 1)])
    with Draft(tmp_path / "a", "model") as draft:
        storing.write(draft, "x", storing.spread(HERE, layout, values(width)))
        stored = draft.publish({})
    np.testing.assert_array_equal(stored.read("x"), values(width))
    if width:
        np.testing.assert_array_equal(storing.spread(HERE, layout, stored.array("x")).joined(), values())
        np.testing.assert_array_equal(stored.array("x")[[140, -1, 3, 3], 1:], values()[[140, -1, 3, 3], 1:])


def test_a_parcel_knows_its_size_and_arrives_aligned():
    parcel, buffers = Parcel({"a": (values(100), np.arange(3))}), []
    head = pickle.dumps(parcel, 5, buffer_callback=buffers.append)
    astray = [memoryview(b"?" + bytes(buffer.raw()))[1:] for buffer in buffers]
    arrived, _ = pickle.loads(head, buffers=astray).open()["a"]
    np.testing.assert_array_equal(arrived, values(100))
    assert (arrived.ctypes.data % 64, arrived.flags.writeable) == (0, True)
    assert parcel.__sizeof__() == pytest.approx(arrived.nbytes, rel=0.02)


@pytest.mark.parametrize(
    ("line", "mount", "names"),
    [
        ("0::/slurm/job_7/step_0", "", ["memory.max", "memory.current", "inactive_file"]),
        (
            "4:memory:/slurm/job_7/step_0",
            "memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
        ),
    ],
)
def test_the_limit_of_any_enclosing_cgroup_is_honoured_less_its_use(tmp_path, line, mount, names):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"5:cpu:/elsewhere\n{line}\n")
    for path, limit in [("slurm/job_7/step_0", "max"), ("slurm/job_7", "9000")]:
        (group := tmp_path / "sys/fs/cgroup" / mount / path).mkdir(parents=True, exist_ok=True)
        (group / names[0]).write_text(limit)
        (group / names[1]).write_text("5000")
        (group / "memory.stat").write_text(f"anon 4000\n{names[2]} 1000\n")
    assert memory.available(tmp_path) == 5000


def test_slurms_limit_is_honoured_without_cgroups(monkeypatch, parts):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "10")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    with pytest.raises(FitError, match="this machine has 0 MB free"):
        fit(parts[0])


def test_a_jobs_driver_counts_against_its_worker():
    workers = {name: {"memory_limit": 2e9, "nthreads": 2} for name in "ab"}
    apart, on_b = (memory.of_workers(workers, driver, 3e8) for driver in (None, "b"))
    assert apart.free - on_b.free == pytest.approx(2 * 3e8)
    assert "(b has a limit of 2,000 MB, and needs 300 MB for the driver)" in on_b.description


def test_a_limit_leaves_room_beside_the_state(tmp_path):
    data = synthetic.ratings(100_000, 50, 400_000, path=tmp_path / "data").data
    state = 4 * 128 * 100_000
    assert Planner(Variational(), data, 30, int(1.05 * state / HEADROOM)).plan(HERE).streamed
    with pytest.raises(FitError, match="the limit is"):
        Planner(Variational(), data, 30, int(1.05 * state)).plan(HERE)


@pytest.mark.parametrize(("error", "final"), [(WorkLost, FitError), (StorageOutage, StorageError)])
def test_setbacks_are_borne_only_for_so_long(monkeypatch, error, final):
    monkeypatch.setattr(patience, "PAUSE", 0.01)
    monkeypatch.setattr(patience, "patience", lambda: 0.1)

    def failing(times):
        left = [error("gone")] * times

        def attempt():
            if left:
                raise left.pop()
            return "done"

        return attempt

    assert patience.Setbacks().outlast(failing(2)) == "done"
    with pytest.raises(final, match="gone") as raised:
        patience.Setbacks().outlast(failing(1000))
    assert type(raised.value) is final
