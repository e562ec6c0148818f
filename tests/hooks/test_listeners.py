"""A listener is told of the events whose methods it overrides, and only their patches are installed."""

import torch
from torch import nn

from probe.hooks.install import listen
from probe.hooks.listeners import Listener
from tests.capture.models import Mlp
from tests.hooks.test_leaving_no_trace import state_of_torch


class Updates(Listener):
    def __init__(self, heard):
        self.heard = heard

    def update_began(self, optimizer, frame):
        self.heard.append("update began")

    def update_ended(self, optimizer, frame):
        self.heard.append("update ended")


class Modules(Listener):
    def __init__(self, heard):
        self.heard = heard

    def module_began(self, module, args, kwargs):
        return lambda result: self.heard.append(type(module).__name__)


def step(model, optimizer, heard):
    def closure():
        model(torch.ones(4)).sum().backward()
        heard.append("gradients")

    optimizer.step(closure)


def test_listeners_come_and_go_in_any_order_and_leave_torch_as_it_was():
    model, heard = Mlp(), []
    optimizer = torch.optim.SGD(model.parameters())
    before, call = state_of_torch(model), nn.Module._call_impl
    stop_updates = listen(Updates(heard))
    assert nn.Module._call_impl is call
    stop_modules = listen(Modules(heard))
    step(model, optimizer, heard)
    assert heard == ["Linear", "GELU", "Linear", "Mlp", "gradients", "update began", "update ended"]

    heard.clear()
    stop_updates()
    stop_updates()
    step(model, optimizer, heard)
    assert heard == ["Linear", "GELU", "Linear", "Mlp", "gradients"]
    stop_modules()
    assert state_of_torch(model) == before
