"""Each method against plain PyTorch in one process, at stage 3 on 3 ranks, across a resume."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from tests.support.models import VOCABULARY, TiedLanguageModel
from tests.support.parity import assert_same_bits, assert_same_weights, weights_of
from tests.support.ranks import DEVICE
from tests.support.tiers import offloading
from tests.training.kit import CLASSES, Plain, classify, data, engine_for, fit, weights, with_a_resume
from zerofit import ZerofitError, training
from zerofit.comm.transports.base import Transport


def by_rank(batch):
    return zip(*(tensor.chunk(3) for tensor in batch), strict=True)


def plain_average(steps, decay):
    plain = Plain()
    average = torch.optim.swa_utils.AveragedModel(
        plain.model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
    )
    average.update_parameters(plain.model)
    trained = plain.train(data(), steps, after_update=lambda _: average.update_parameters(plain.model))
    return trained, weights_of(plain.model, average.module.state_dict()), average


def with_average(engine):
    before = weights(engine)
    with training.averaged_weights(engine):
        average = weights(engine)
    assert_same_bits(weights(engine), before)
    return before, average


def test_moving_average_resumes_on_other_ranks_and_is_what_evaluations_use(three, two, tmp_path):
    def read(engine):
        sharded = sum(row.measured for row in engine.memory_report().rows if row.kind == "moving_average")
        whole = 4 * sum(parameter.numel() for parameter in engine.parameters())
        return with_average(engine), sharded < whole, engine.monitor.latest

    callbacks = lambda: [training.MovingAverage(0.8)]  # noqa: E731
    *expected, average = plain_average(6, 0.8)
    actual, is_sharded, _ = with_a_resume(
        three, tmp_path / "a", data(), callbacks, after=3, steps=6, then=two, read=read
    )
    assert_same_weights(list(actual), expected)
    assert is_sharded
    options = {"after": 3, "steps": 6, "eval_dataset": data(5), "read": None}
    (evaluation,) = with_a_resume(three, tmp_path / "b", data(), callbacks, **options)
    assert evaluation["loss"] == pytest.approx(classify(average, [t.to(DEVICE) for t in data(5).tensors]).item())


@pytest.mark.parametrize(("stage", "tier"), [(0, None), (1, None), (2, "cpu"), (3, "nvme")])
def test_moving_average_is_the_same_at_any_stage_and_tier(two, transport, tmp_path, stage, tier):
    def train(_rank):
        zero = offloading(tier, "none", tmp_path)["zero_optimization"] if tier else {}
        fit(
            engine := engine_for(stage=stage, zero=zero, transport=transport),
            data(),
            steps=3,
            callbacks=[training.MovingAverage(0.8)],
        )
        return with_average(engine)

    assert_same_weights(list(two.run(train)[1]), list(plain_average(3, 0.8)[:2]))


def test_a_companion_that_a_resumed_run_drops_is_named(one, tmp_path):
    def train(_rank):
        first = engine_for()
        training.update_average(first, 0.5)
        first.save_checkpoint(tmp_path)
        (second := engine_for()).load_checkpoint(tmp_path)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("zerofit.engine.checkpointing.attachments._log.warning", lambda *words: said.append(words[1]))
            said = []
            fit(second, data(), steps=2)
        return said

    assert one.run(train) == [["moving_average"]]


def test_sequence_length_warmup(three, tmp_path):
    tokens = torch.randint(VOCABULARY, (24, 17), generator=torch.Generator().manual_seed(0), device="cpu")
    text, lengths = TensorDataset(tokens[:, :-1], tokens[:, 1:]), [4, 8, 12, 16, 16, 16]

    def predict(model, batch):
        return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())

    expected = Plain(TiedLanguageModel).train(
        text, 6, lambda model, batch, step: predict(model, [part[:, : lengths[step]] for part in batch])
    )
    callbacks = lambda: [training.SequenceLengthWarmup(start=0.25, until=0.5, multiple=2)]  # noqa: E731
    actual = with_a_resume(three, tmp_path, text, callbacks, after=2, steps=6, model=TiedLanguageModel, loss_fn=predict)
    assert_same_weights(actual, expected)


def convolutions():
    layers = nn.Conv2d(2, 5, 3, padding=1), nn.Tanh(), nn.Conv2d(5, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(5, CLASSES))


def test_resizing_channels_last_mixup_and_smoothing_together(three, tmp_path):
    images, sides = data(24, (2, 16, 16)), [8, 12, 16, 16]

    def by_hand(model, batch, step):
        losses = []
        for rank, (x, y) in enumerate(by_rank(batch)):
            x, rng = (
                F.interpolate(x, sides[step], mode="bilinear", antialias=True),
                np.random.default_rng([0, step, rank]),
            )
            own, partners = rng.beta(0.7, 0.7), rng.permutation(4)
            logits = model(own * x + (1 - own) * x[partners])
            parts = (F.cross_entropy(logits, labels, label_smoothing=0.2) for labels in (y, y[partners]))
            losses.append(own * next(parts) + (1 - own) * next(parts))
        return sum(losses) / 3

    def checked(engine, batch):
        assert batch[0].is_contiguous(memory_format=torch.channels_last)
        return classify(engine, batch)

    def callbacks():
        labels = training.LabelSmoothing(CLASSES, 0.2), training.MixUp(CLASSES, 0.7)
        return [training.ProgressiveResizing(0.5, until=0.5), *labels, training.ChannelsLast()]

    actual = with_a_resume(three, tmp_path, images, callbacks, after=1, steps=4, model=convolutions, loss_fn=checked)
    assert_same_weights(actual, Plain(convolutions).train(images, 4, by_hand))


def test_labels_of_pixels_are_resized_with_their_images():
    batch = {"x": torch.ones(2, 3, 8, 16), "y": torch.arange(16).expand(2, 8, 16), "id": torch.arange(2)}
    small = training.resize_images(batch, 0.5)
    assert (small["x"].shape, small["y"][0, 0].tolist(), small["id"].tolist()) == (
        (2, 3, 4, 8),
        [*range(1, 16, 2)],
        [0, 1],
    )


def sample_losses(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="none")


def test_selective_backprop(three, tmp_path):
    def by_hand(model, batch, step):
        losses = sample_losses(model, batch).view(3, 4)
        return losses.topk(2).values.mean() if 1 <= step < 4 else losses.mean()

    callbacks = lambda: [training.SelectiveBackprop(sample_losses, 0.5, start=0.2, until=0.8)]  # noqa: E731
    assert_same_weights(
        with_a_resume(three, tmp_path, data(), callbacks, after=2, steps=5), Plain().train(data(), 5, by_hand)
    )


def test_layer_freezing(three, tmp_path):
    plain = Plain()
    expected = plain.train(
        data(), 6, after_update=lambda step: plain.model.blocks[: max(step - 2, 0)].requires_grad_(False)
    )
    callbacks = lambda: [training.LayerFreezing(start=1 / 3, level=1)]  # noqa: E731
    assert_same_weights(with_a_resume(three, tmp_path, data(), callbacks, after=4, steps=6), expected)


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_frozen_layers_free_their_state_and_traffic_and_can_thaw(two, stage):
    dataset = data()

    def measure(engine, steps):
        name = "reduce_scatter" if stage else "start_all_reduce"
        sent, real = [], getattr(Transport, name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Transport, name, lambda *arguments: sent.append(1) or real(*arguments))
            fit(engine, dataset, steps=steps)
        return {row.kind: row.measured for row in engine.memory_report().rows} | {"reductions": len(sent)}

    def train(_rank):
        before = measure(engine := engine_for(stage=stage), 1)
        training.freeze_layers(engine, 0.75)
        after = measure(engine, 2)
        engine.module.requires_grad_(True)
        return before, after, measure(engine, 3), weights(engine)

    before, after, thawed, actual = two.run(train)[0]
    assert all(after[kind] < before[kind] / 2 for kind in ("optimizer", "gradients", "reductions")), (before, after)
    assert (thawed["optimizer"], thawed["gradients"]) == (before["optimizer"], before["gradients"])
    plain = Plain()

    def by_hand(step):
        for parameter in plain.model.blocks[:3].parameters() if step < 3 else ():
            plain.optimizer.state.pop(parameter.requires_grad_(step == 2), None)

    assert_same_weights(actual, plain.train(data(), 3, after_update=by_hand))


def test_an_embedding_that_the_head_shares_is_not_frozen(one):
    def freeze(_rank):
        tied, untied = engine_for(TiedLanguageModel), TiedLanguageModel()
        untied.head = copy.deepcopy(untied.head)
        for engine in (tied, engine_for(lambda: untied)):
            training.freeze_layers(engine, 0.4)
        return [
            [p.requires_grad for p in (m.embedding.weight, m.blocks[0].up.bias, m.blocks[1].up.bias)]
            for m in (tied, untied)
        ]

    assert one.run(freeze) == [[[True, False, True], [False, False, True]]]


@pytest.mark.parametrize(
    ("callbacks", "says"),
    [
        (lambda: [training.MovingAverage(), training.MovingAverage(0.9)], "applied twice"),
        (
            lambda: [training.ProgressiveResizing(), training.SequenceLengthWarmup()],
            "Warmup conflicts with Progressive",
        ),
        (lambda: [training.MixUp(3), training.LabelSmoothing(4)], "3 classes and the other 4"),
        (lambda: [training.LabelSmoothing(2)], "outside 0 to 1"),
        (lambda: [training.LabelSmoothing(3, targets="labels")], "no tensor at 'labels'"),
        (lambda: [training.MixUp(3, inputs=1)], "Token ids cannot be mixed"),
        (lambda: [training.ProgressiveResizing()], "no floating-point tensor of shape"),
        (lambda: [training.SelectiveBackprop(classify, start=0)], "one loss for each sample"),
        (lambda: [training.MovingAverage(1)], "`decay` is 1"),
        (lambda: [training.Pruning({0: 0.5}, ["absent"])], "No trainable parameter matches"),
    ],
)
def test_methods_that_cannot_work_say_why(one, callbacks, says):
    def train(_rank):
        with pytest.raises(ZerofitError, match=says):
            fit(engine_for(), data(), steps=2, callbacks=callbacks())
        return True

    assert all(one.run(train))
