"""The collectives of torch_npu that go around the dispatcher, against the same programs on plain gloo."""

import functools
import inspect
import sys
import types

import pytest
import torch
import torch.distributed as dist

from probe import PrecisionDebugger, compare_dumps, open_dump
from probe.analysis.check import check_dump
from probe.analysis.overflow import check_overflow
from probe.hooks.collectives import hccl
from probe.hooks.patches import Patches
from probe.records import tensors_of
from tests.analysis.check.test_hangs import run_until_stuck
from tests.ranks import programs
from tests.ranks.programs import SIZE, own
from tests.support import coalescing
from tests.support.hccl import ROUTES, import_torch_npu
from tests.support.observing import listen_to_collectives
from tests.support.ranks import launch

ROWS = [1, 3, 2]
COUNTS = [[1, 2, 3], [4, 0, 2], [2, 2, 2]]
TASKS = ("statistics", "tensor")


def use(route):
    coalescing.install()
    return import_torch_npu(route) if route else None


def exchange(batch_isend_irecv, sent, group=None, ranks=range(SIZE), tag=0):
    at, received = ranks.index(dist.get_rank()), torch.zeros_like(sent)
    after, before = ranks[(at + 1) % len(ranks)], ranks[at - 1]
    batch = [dist.P2POp(dist.isend, sent, after, group, tag), dist.P2POp(dist.irecv, received, before, group, tag)]
    for work in batch_isend_irecv(batch):
        work.wait()
    return received


def gather_on(root, gather, sent, group=None, **options):
    pieces = [torch.zeros(6) for _ in range(dist.get_world_size(group))] if dist.get_rank() == root else None
    return gather(sent, pieces, root, group, **options), pieces


def replaced_functions(batch_isend_irecv, gather, gather_object):
    rank, pair, objects = dist.get_rank(), dist.new_group([1, 2]), [None] * SIZE
    results = [exchange(batch_isend_irecv, own(rank)) * 2, exchange(batch_isend_irecv, -own(rank), tag=5)]
    if torch.__version__ >= "2.13":  # before that, torch's own isend of complex numbers has one more record, of a view
        results += [torch.view_as_real(exchange(batch_isend_irecv, own(rank) * 1j))]
    results += gather_on(1, gather, own(rank))[1] or []
    work, pieces = gather_on(0, gather, own(rank) + 1, async_op=True)
    work.wait()
    results += pieces or []
    if rank:
        results += [exchange(batch_isend_irecv, own(rank), pair, [1, 2])]
        results += gather_on(2, gather, own(rank), pair)[1] or []
    else:
        gather(own(rank), None, 2, pair)  # it is no member
        with pytest.raises(ValueError, match="gather_list"):
            gather(own(rank), None, 0)
    gather_object({"rank": rank}, objects if rank == 2 else None, 2)
    if rank == 0:  # a batch on one side only
        dist.isend(own(7), 1).wait()
    elif rank == 1:
        batch_isend_irecv([dist.P2POp(dist.irecv, torch.zeros(6), 0)])[0].wait()
    dist.all_reduce(own(rank))
    return [result.tolist() for result in results], objects


def current_functions():
    return dist.batch_isend_irecv, dist.gather, dist.gather_object


def import_first(route, folder):
    use(route)
    functions = current_functions()  # as `from torch.distributed import ...` takes them
    debugger = PrecisionDebugger(dump_path=folder, task="tensor")
    exchange(functions[0], own(0))  # counted, though outside the step
    with debugger.record():
        results = replaced_functions(*functions)
    assert functions == current_functions() and "gather_list" in inspect.signature(dist.gather).parameters
    return results


def debugger_first(folder):
    debugger = PrecisionDebugger(dump_path=folder, task="tensor")
    use("direct")
    exchange(dist.batch_isend_irecv, own(0))
    with debugger.record():
        return replaced_functions(*current_functions())


def listening(route, folder):
    use(route)
    heard, functions = [], current_functions()
    codes = [function.__code__ for function in functions]

    def listener(call):
        entry = [call.op, call.root, call.peer, [tensor.tolist() for tensor in call.sent]]
        heard.append(entry)
        return lambda problem: entry.extend([problem, [tensor.tolist() for tensor in call.received]])

    stop = listen_to_collectives(listener)
    replaced_functions(*functions)
    stop()
    return heard, codes == [function.__code__ for function in functions]


def pipeline(route, folder):
    use(route)
    return programs.pipeline(folder)


def compiled(route, folder):
    use(route)
    untraced = torch.compiler.disable(exchange)  # Dynamo cannot follow a call of a backend
    step = torch.compile(lambda x: untraced(dist.batch_isend_irecv, x * 2) + 1, backend="eager")
    with PrecisionDebugger(dump_path=folder, task="tensor").record():
        return step(own(dist.get_rank())).tolist()


def hidden_calls(vendor):
    """By the name of the record of each."""
    rank = dist.get_rank()
    rows, columns = own(rank, 12).view(6, 2), [row[rank] for row in COUNTS]
    return {
        "irecv": lambda: exchange(dist.batch_isend_irecv, own(rank)),
        "gather": lambda: gather_on(1, dist.gather, own(rank)),
        "all_gather": lambda: vendor.all_gather_into_tensor_uneven(torch.zeros(6, 2), rows[: ROWS[rank]], ROWS),
        "all_gather evenly": lambda: vendor.all_gather_into_tensor_uneven(torch.zeros(6, 2), rows[:2]),
        "reduce_scatter": lambda: vendor.reduce_scatter_tensor_uneven(torch.zeros(ROWS[rank], 2), rows, ROWS),
        "reduce_scatter later": lambda: vendor.reduce_scatter_tensor_uneven(
            torch.zeros(2, 2), rows, op=dist.ReduceOp.MAX, async_op=True
        ).wait(),
        "all_to_all_single": lambda: vendor.all_to_all_vc(torch.zeros(sum(columns)), own(rank).view(2, 3), COUNTS),
    }


HIDDEN_CALLS = ["irecv", "gather", "all_gather", "all_gather evenly", "reduce_scatter", "reduce_scatter later"]
HIDDEN_CALLS += ["all_to_all_single"]


def one_call_a_step(route, is_faulty, folder):
    vendor = use(route)
    if is_faulty and dist.get_rank() == 1:
        vendor.distributed_c10d.DAMAGE = lambda tensor: tensor.view(-1)[-1:].add_(3)
    for task in TASKS:
        debugger = PrecisionDebugger(dump_path=folder / task, task=task)
        for name in HIDDEN_CALLS:
            with debugger.record():
                hidden_calls(vendor)[name]()


def nan_travels(route, folder):
    vendor, rank = use(route), dist.get_rank()
    with PrecisionDebugger(dump_path=folder).record():
        received = exchange(dist.batch_isend_irecv, torch.sqrt(own(rank) - 100 * (rank == 2)))
        vendor.all_gather_into_tensor_uneven(whole := torch.zeros(6), received[: ROWS[rank]], ROWS)
        whole.mean()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    scenarios = {f.__name__: functools.partial(f, None) for f in (import_first, listening, pipeline)}
    return launch(tmp_path_factory, SIZE, scenarios | {"debugger_first": debugger_first}, forked=True)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """In new processes, so that the first scenarios come before any debugger."""
    scenarios = {
        f"{f.__name__} {route}": functools.partial(f, route)
        for f in (listening, import_first, pipeline, nan_travels)
        for route in ROUTES
    }
    for route in ROUTES[:2]:
        scenarios[f"faulty {route}"] = functools.partial(one_call_a_step, route, True)
        scenarios[f"healthy {route}"] = functools.partial(one_call_a_step, route, False)
    return launch(tmp_path_factory, SIZE, scenarios | {"compiled": functools.partial(compiled, "direct")})


def described(folder, rank):
    """Every record's name, and all that a collective's record says but for the name of its group."""
    found = []
    for record in open_dump(folder).records(step=0, rank=rank):
        found.append(record.name)
        if record.op.startswith("Distributed."):
            sides = record.inputs, record.outputs
            values = [[(slot, info.load().tolist()) for slot, info in tensors_of(side)] for side in sides]
            found.append((record._detail | {"channel": ""}, [list(side) for side in sides], values))
    return found


def assert_quiet(result):
    assert (result.verdict, result.suspects) == ("agrees", []), result


def assert_same(run, golden):
    assert run.results == golden.results
    for rank in range(SIZE):
        assert described(run.folder, rank) == described(golden.folder, rank)
    assert open_dump(run.folder).notes == []
    assert_quiet(check_dump(run.folder))
    assert compare_dumps(run.folder, golden.folder).verdict == "identical"


@pytest.mark.parametrize("route", ROUTES)
def test_records_are_those_of_gloo(runs, plain, route):
    assert_same(runs[f"import_first {route}"], plain["import_first"])


def test_torch_npu_may_be_imported_after_the_debugger_is_made(plain):
    assert_same(plain["debugger_first"], plain["import_first"])


@pytest.mark.parametrize("route", ROUTES)
def test_a_listener_hears_what_it_does_on_gloo_and_leaves_nothing_behind(runs, plain, route):
    results = runs[f"listening {route}"].results
    assert results == plain["listening"].results
    assert results[1][0][1] == ["irecv", None, 0, [], None, [own(0).tolist()]] and results[1][1]


@pytest.mark.parametrize("route", ROUTES)
def test_a_pipeline_is_unchanged_and_pairs_with_gloos(runs, plain, route):
    run, golden = runs[f"pipeline {route}"], plain["pipeline"]
    assert run.results == golden.results and all(without == recorded for without, recorded in run.results)
    names = [[record.name for record in open_dump(one.folder).records(0, 1)] for one in (run, golden)]
    assert names[0] == names[1] and "Distributed.irecv.5.forward" in names[0]
    assert compare_dumps(run.folder, golden.folder).verdict == "identical"


def test_a_batch_inside_a_compiled_function(runs):
    run = runs["compiled"]
    [record] = [record for record in open_dump(run.folder).records(0, 1) if record.op == "Distributed.irecv"]
    assert record.outputs["mutated.0"].load().tolist() == (own(0) * 2).tolist()
    assert run.results[1] == (own(0) * 2 + 1).tolist()


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("step", "name"), [*enumerate(HIDDEN_CALLS)], ids=HIDDEN_CALLS)
def test_a_wrong_result_is_found(runs, route, task, step, name):
    [suspect] = check_dump(runs[f"faulty {route}"].folder / task, step=step).suspects
    assert suspect.op == f"Distributed.{name.split()[0]}"
    assert suspect.source.startswith("tests/ranks/test_hccl.py:")
    is_shared = (task, name) == ("statistics", "all_to_all_single")  # one total for all
    assert suspect.evidence["ranks"] == ([0, 1, 2] if is_shared else [1])
    twin = check_dump(runs[f"healthy {route}"].folder / task, step=step)
    assert_quiet(twin)
    assert not [reason for reason in twin.details["not_checked"] if "collective" in reason]


@pytest.mark.parametrize("route", ROUTES)
def test_received_data_is_traced_to_its_producer(runs, route):
    [suspect] = check_overflow(runs[f"nan_travels {route}"].folder).suspects
    assert (suspect.op, suspect.rank) == ("Torch.sqrt", 2)


def test_a_release_with_other_parameters_runs_on_with_a_warning(monkeypatch):
    vendor, patches, warnings = types.ModuleType(hccl.MODULE), Patches(), []
    vendor._batch_isend_irecv = lambda items, scale=2: items * scale
    monkeypatch.setitem(sys.modules, hccl.MODULE, vendor)
    monkeypatch.setattr(hccl, "warn", warnings.append)
    hccl.intercept(patches, lambda *_: pytest.fail("there is nothing to report"))
    with pytest.raises(TypeError, match="unsupported operand"):
        vendor._batch_isend_irecv(None)
    assert warnings == [], "the call was at fault"
    assert vendor._batch_isend_irecv(3) == 6 and "is not recorded" in warnings[0]
    patches.clear()
    assert vendor._batch_isend_irecv(4) == 8 and vars(vendor._batch_isend_irecv) == {}


def ring(route, absent, rank):
    import_torch_npu(route)
    dist.barrier()
    if rank != absent:
        exchange(dist.batch_isend_irecv, own(rank))
        dist.barrier()


def gathering(route, absent, rank):
    import_torch_npu(route)
    dist.barrier()
    if rank != absent:
        gather_on(0, dist.gather, own(rank))


@pytest.mark.parametrize("route", ROUTES[:2])
@pytest.mark.parametrize(
    ("program", "absent", "entries", "op"),
    [(ring, 2, [3, 3, 1], "irecv"), (gathering, 0, [1, 2, 2], "gather")],
    ids=["a stage never sends", "the root never broadcasts the shapes"],
)
def test_a_hang_is_explained(tmp_path, route, program, absent, entries, op):
    suspects = run_until_stuck(tmp_path, functools.partial(program, route, absent), entries).suspects
    assert {s.rank for s in suspects} == {absent} and f"Distributed.{op}" in {s.op for s in suspects}
    assert all(f"rank {absent} never entered" in suspect.reason for suspect in suspects)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_a_healthy_ring_that_was_killed_is_not_blamed(tmp_path, route):
    result = run_until_stuck(tmp_path, functools.partial(ring, route, None), [4, 4, 4])
    assert (result.verdict, result.suspects) == ("inconclusive", [])
