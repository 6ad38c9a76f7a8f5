"""Grafted models beside other threads, and across a fork."""

import contextlib
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opgraft

TIMEOUT = 60
X = torch.arange(4.0)


def double(x):
    return 2 * x


class Halver:
    @staticmethod
    def halve(x):
        return x / 2


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)


class Model(torch.nn.Module):
    def forward(self, x, pause=lambda: None):
        x = double(x)
        pause()
        return double(x)


class StandIn:
    """For `double`. It records the thread of each call."""

    def __init__(self):
        self.threads = []

    def __call__(self, x):
        self.threads.append(threading.get_ident())
        return x + x


def grafted_model():
    stand_in = StandIn()
    model = opgraft.graft(Model(), X, functions={double: stand_in})
    stand_in.threads.clear()
    return model, stand_in


@pytest.fixture(autouse=True)
def function_restored():
    original = double
    yield
    assert double is original


@contextlib.contextmanager
def paused_in_forward(model):
    """Another thread is in the middle of the model's forward for as long as this lasts."""
    entered, resume = threading.Event(), threading.Event()

    def pause():
        entered.set()
        assert resume.wait(TIMEOUT), "the main thread was blocked by this forward"

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(model, X, pause)
        try:
            assert entered.wait(TIMEOUT)
            yield
        finally:
            resume.set()
        assert torch.equal(result.result(), 4 * X)


def test_forwards_overlap_and_each_reaches_its_own_stand_in():
    (first, of_first), (second, of_second) = grafted_model(), grafted_model()
    models = [first, first, second, Model()]
    barrier = threading.Barrier(len(models), timeout=TIMEOUT)

    def run(model):
        assert torch.equal(model(X, barrier.wait), 4 * X)
        return threading.get_ident()

    with ThreadPoolExecutor(len(models)) as pool:
        threads = list(pool.map(run, models))
    assert sorted(of_first.threads) == sorted(threads[:2] * 2)
    assert of_second.threads == [threads[2]] * 2


def test_each_kind_of_attribute_is_restored_even_after_an_error():
    class Kinds(torch.nn.Module, Halver):
        def forward(self, x, fails=False):
            x = self.negate(self.halve(Twice.apply(double(x))))
            if fails:
                raise KeyError("on purpose")
            return x

        def negate(self, x):
            return -x

    def attributes():
        return [dict(vars(owner)) for owner in (Kinds, Halver, Twice)], double

    before = attributes()
    functions = {
        double: StandIn(),
        Twice.apply: StandIn(),
        Halver.halve: lambda x: x * 0.5,
        Kinds.negate: lambda self, x: 0 - x,
    }
    model = opgraft.graft(Kinds(), X, functions=functions)
    assert torch.equal(model(X), -2 * X)
    assert attributes() == before
    with pytest.raises(KeyError, match="on purpose"):
        model(X, fails=True)
    assert attributes() == before


def test_grafting_while_another_thread_is_in_a_forward():
    running, of_running = grafted_model()
    with paused_in_forward(running):
        model, stand_in = grafted_model()
        assert torch.equal(model(X), 4 * X)
    assert torch.equal(model(X), 4 * X)
    assert stand_in.threads == [threading.get_ident()] * 4
    assert len(of_running.threads) == 2
    assert threading.get_ident() not in of_running.threads


def test_forking_while_another_thread_is_in_a_forward():
    model, stand_in = grafted_model()

    def in_child():
        stand_in.threads.clear()
        assert torch.equal(Model()(X), 4 * X)
        assert stand_in.threads == []
        assert torch.equal(model(X), 4 * X)
        # A new thread would wait for ever for a lock that the fork has left taken.
        with ThreadPoolExecutor(1) as pool:
            assert torch.equal(pool.submit(model, X).result(), 4 * X)
        assert len(stand_in.threads) == 4
        assert torch.equal(grafted_model()[0](X), 4 * X)

    with paused_in_forward(model):
        child = multiprocessing.get_context("fork").Process(target=in_child)
        child.start()
        child.join(TIMEOUT / 2)
        status = child.exitcode
        child.kill()
        child.join()
    assert status == 0
