"""Pretrained models with static shapes through `compile`, against eager PyTorch and torchax."""

import torch

import refimpl
from bench import pretrained, torchax_rival
from bench.timing import QUICK, ratio

# Several calls in a row, as one contender's idle threads spin for a while into the next one's turn.
TURNS = {"calls": 1 if QUICK else 3, "rounds": 7}


class _StaticModel:
    params = (list(pretrained.MODELS),)
    param_names = ("model",)
    unit = "ratio"

    def setup(self, name):
        model, inputs = pretrained.load(name)
        fast = refimpl.compile(model)
        self.compiled = torch.no_grad()(lambda: fast(**inputs))
        self.eager = torch.no_grad()(lambda: model(**inputs))
        pretrained.check(self.compiled()[0], self.eager()[0])


class AgainstEager(_StaticModel):
    def track_time_ratio(self, name):
        return ratio(self.compiled, self.eager, **TURNS)


class AgainstTorchax(_StaticModel):
    def setup(self, name):
        if not torchax_rival.is_installed():
            raise NotImplementedError("run `python -m bench.torchax_rival install` first")
        super().setup(name)

    def track_time_ratio(self, name):
        with torchax_rival.running(name) as torchax:
            return ratio(self.compiled, torchax, **TURNS)
