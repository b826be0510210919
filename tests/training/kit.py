"""A small classifier, its data, and a plain one-process loop for the oracle."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import zerofit
from tests.support.models import Stack
from tests.support.parity import Case, adamw, weights_of
from tests.support.ranks import DEVICE, start
from tests.support.transports import BOTH_KINDS, use_transport

BATCH, CLASSES, CLIP = 12, 3, 0.5


def data(count=36, shape=(7,), seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, *shape, generator=generator, device="cpu")
    return TensorDataset(inputs, torch.randint(CLASSES, (count,), generator=generator, device="cpu"))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def engine_for(model=Stack, stage=3, optimizer=adamw, transport=BOTH_KINDS[0], zero=None, **config):
    config = {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": CLIP} | config
    config |= {"zero_optimization": {"stage": stage, **(zero or {})}, "communication": use_transport(transport)}
    return start(Case(model).build(), config, optimizer=optimizer)


def weights(engine):
    return weights_of(engine.module, engine.full_state_dict())


def fit(engine, dataset, loss_fn=classify, **options):
    return zerofit.fit(engine, dataset, loss_fn, **{"shuffle": False, "progress": False} | options)


class Plain:
    """Whole batches in their order. Subclasses and arguments change what a method changes."""

    def __init__(self, model=Stack, optimizer=adamw):
        self.model = Case(model).build()
        self.optimizer, self.step = optimizer(list(self.model.parameters())), 0

    def train(self, dataset, steps, loss=None, before_update=None, after_update=None):
        batches = list(zip(*(tensor.to(DEVICE).split(BATCH) for tensor in dataset.tensors), strict=True))
        while self.step < steps:
            batch = batches[self.step % len(batches)]
            (loss(self.model, batch, self.step) if loss else classify(self.model, batch)).backward()
            before_update and before_update()
            nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
            after_update and after_update(self.step)
        return weights_of(self.model, self.model.state_dict())


class Interrupted(Exception):
    pass


class Interrupt(zerofit.training.Callback):
    def __init__(self, after):
        self.after = after

    def on_batch(self, run, batch):
        if run.step == self.after:
            raise Interrupted
        return batch


def with_a_resume(ranks, folder, dataset, callbacks, *, after, read=weights, then=None, loss_fn=classify, **options):
    """Trains until `after`, loses the engine, and makes the same call again with a new one, maybe on other ranks."""
    fitting = {key: options.pop(key) for key in ("steps", "epochs", "eval_dataset", "eval_every") if key in options}

    def attempt(extra):
        engine = engine_for(checkpoint={"dir": str(folder), "every_steps": after, "auto_resume": True}, **options)
        try:
            run = fit(engine, dataset, loss_fn, callbacks=[*callbacks(), *extra], **fitting)
        except Interrupted:
            return engine.global_steps
        return read(engine) if read else run.evaluations

    assert ranks.run(lambda _: attempt([Interrupt(after)])) == [after] * ranks.size
    return (then or ranks).run(lambda _: attempt([]))[-1]
