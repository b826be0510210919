import copy

import pytest
import torch

from tests.support.models import Weights
from tests.support.parity import adamw, assert_same_bits, assert_same_weights, sgd
from tests.support.sampling import slow
from tests.training.kit import Plain, data, engine_for, fit, weights, with_a_resume
from zerofit import training


class Pruned(Plain):
    """With one stable sort of all matrices' magnitudes."""

    def __init__(self, **options):
        super().__init__(**options)
        self.masks = {p: torch.ones_like(p, dtype=torch.bool) for p in self.model.parameters() if p.dim() > 1}

    def prune(self, sparsity):
        sizes = torch.cat([torch.where(mask, p.detach().abs(), -1).flatten() for p, mask in self.masks.items()])
        kept = torch.ones_like(sizes, dtype=torch.bool)
        kept[sizes.argsort(stable=True)[: round(sparsity * len(sizes))]] = False
        for (p, mask), part in zip(self.masks.items(), kept.split([p.numel() for p in self.masks]), strict=True):
            mask &= part.view_as(p)
        self.mask(
            lambda p: [p.data, *(v for v in self.optimizer.state[p].values() if getattr(v, "shape", 0) == p.shape)]
        )

    def mask(self, tensors_of):
        for p, mask in self.masks.items():
            for tensor in tensors_of(p):
                tensor.mul_(mask)

    def run(self, steps, schedule=None):
        def after(step):
            self.mask(lambda p: [p.data])
            if step in (schedule or {}):
                self.prune(schedule[step])

        return self.train(data(), steps, before_update=lambda: self.mask(lambda p: [p.grad]), after_update=after)


class Orthogonal(torch.optim.Optimizer):
    """Like Muon, it needs whole matrices, and moves weights whose gradient is 0."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for p in self.param_groups[0]["params"]:
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(p.grad, 0.5)
            p.data -= 0.1 * (momentum + momentum.mean())


@pytest.mark.parametrize("optimizer", [adamw, *slow(Orthogonal)])
def test_masks_hold_on_weights_and_state_across_a_resume(three, two, tmp_path, optimizer):
    schedule, plain = {1: 0.4, 4: 0.7}, Pruned(optimizer=optimizer)
    key = "exp_avg_sq" if optimizer is adamw else "momentum"

    def read(engine):
        return weights(engine), engine.full_tensor("blocks.1.up.weight", key).cpu()

    callbacks = lambda: [training.Pruning(schedule)]  # noqa: E731
    actual = with_a_resume(
        three, tmp_path, data(), callbacks, after=2, steps=6, then=two, optimizer=optimizer, read=read
    )
    expected = plain.run(6, schedule), plain.optimizer.state[plain.model.blocks[1].up.weight][key].cpu()
    assert_same_weights(actual, expected)
    matrices = torch.cat([value.flatten() for value in actual[0].values() if value.dim() > 1])
    assert (matrices == 0).sum() == round(0.7 * len(matrices))


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_the_threshold_is_exact_among_ties_and_neighbouring_floats(three, transport, stage):
    values = torch.tensor([1.0, -1.0, 1.0, 1 + 2**-23, 0.0, 1 - 2**-24, -1.0, 1e-45] * 25, device="cpu")

    def model():
        (made := Weights(a=(10, 20), b=(20, 10))).a.data.copy_(values.view(10, 20))
        made.b.data.copy_(values.view(20, 10))
        return made

    def prune(_rank):
        engine = engine_for(model, stage, transport=transport)
        return training.prune(engine, 0.7), torch.cat(
            [engine.full_tensor(name, "mask").flatten() for name in "ab"]
        ).cpu()

    (plain := Pruned(model=model)).prune(0.7)
    threshold, mask = three.run(prune)[1]
    assert threshold == 1
    assert_same_bits(mask, torch.cat([each.flatten() for each in plain.masks.values()]).cpu())


@pytest.mark.slow
def test_rewinding_keeps_the_masks_and_takes_all_else_back(three, tmp_path):
    def lottery(_rank):
        engine = engine_for(optimizer=sgd)
        fit(engine, dataset := data(), steps=1)
        engine.save_checkpoint(tmp_path)
        for sparsity in (0.3, 0.6):
            fit(engine, dataset, steps=3)
            training.prune(engine, sparsity)
            training.rewind(engine, tmp_path)
        return fit(engine, dataset, steps=3).step, weights(engine)

    (plain := Pruned(optimizer=sgd)).run(1)
    early = copy.deepcopy((plain.model.state_dict(), plain.optimizer.state_dict()))
    for sparsity in (0.3, 0.6):
        plain.run(3)
        plain.prune(sparsity)
        plain.model.load_state_dict(early[0])
        plain.optimizer.load_state_dict(copy.deepcopy(early[1]))
        plain.step = 1
        plain.prune(0)
    assert_same_weights(three.run(lottery)[0], (3, plain.run(3)))


def test_the_moving_average_of_a_pruned_model_is_pruned(two):
    def train(_rank):
        engine = engine_for(bf16={"enabled": True, "auto_cast": True})
        fit(engine, data(), steps=3, callbacks=[training.MovingAverage(0.5), training.Pruning({2: 0.5})])
        return [engine.full_tensor("head.weight", kind).ne(0).cpu() for kind in ("mask", "weight", "moving_average")]

    mask, *others = two.run(train)[0]
    assert not mask.all()
    assert_same_bits(others, [mask, mask])
