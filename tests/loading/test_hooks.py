"""The dispatcher of hooks."""

import threading

import torch
from torch.utils.data import DataLoader

from autotune.config.settings import Settings
from autotune.loading import hooks


def test_hooks_run_in_the_order_of_their_layers_however_they_were_registered(monkeypatch):
    monkeypatch.setattr(hooks, "_hooks", {})
    called = []
    for layer in reversed(hooks.Layer):
        hooks.register(layer, lambda loader, real, layer=layer: called.append(layer) or real())
    assert len(list(DataLoader(range(3)))) == 3 and called == list(hooks.Layer)
    called.clear()
    iter(hooks.InternalLoader(range(3)))
    assert called == [hooks.Layer.BOOSTS]


def test_a_function_is_wrapped_only_while_it_has_listeners():
    class Owner:
        function = real = staticmethod(lambda: "result")

    hook, calls = hooks.CallHook(Owner, "function"), []
    hook.add_once(lambda: calls.append("second"), after_calls=2)
    assert [Owner.function() for _ in range(3)] == ["result"] * 3
    assert calls == ["second"] and Owner.function is Owner.real


def test_threads_that_a_prefetching_thread_sets_reach_the_thread_that_computes():
    before = torch.get_num_threads()
    reader = threading.Thread(target=hooks.apply_step_threads, args=[Settings(intra_op_threads=before + 1)])
    try:
        reader.start(), reader.join()
        torch.ones(1, requires_grad=True).backward()
        assert torch.get_num_threads() == before + 1
    finally:
        Settings(intra_op_threads=before).apply_threads()
