"""Models that are built on the meta device, or filled from a weights file."""

import json
import logging
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from tests.integrations import test_transformers
from tests.support.models import WIDTH, Block, Stack, TiedLanguageModel, next_token_loss
from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    sgd,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE, start
from tests.support.transports import TRANSPORTS, use_transport
from tests.zero.plan.test_memory import live_tensor_bytes
from tests.zero.step.test_full_tensors import ADAMW, Linearised, exact_gradients, with_adamw
from zerofit.engine.build import builder
from zerofit.zero.storage.flat import Flat

pytestmark = pytest.mark.filterwarnings("ignore")


def start_on_meta(model, stage=3, transport=TRANSPORTS[0], config=None, **options):
    torch.manual_seed(0)
    with torch.device("meta"):
        built = model()
    common = {"zero_optimization": {"stage": stage}, "gradient_clipping": 0, "communication": use_transport(transport)}
    return start(built, common | (config or {}), **options)


def loaded(model, state):
    built = model()
    built.load_state_dict(state)
    return built


@every_stage
@pytest.mark.parametrize("optimizer", ["SGD", "Adagrad", "Muon"])
def test_tied_model_from_meta_trains_as_plain_pytorch_does_from_the_same_values(three, transport, stage, optimizer):
    case = {
        "SGD": Case(TiedLanguageModel, next_token_loss),
        "Adagrad": Case(
            TiedLanguageModel, next_token_loss, partial(torch.optim.Adagrad, initial_accumulator_value=0.1)
        ),
        "Muon": Case(Linearised, exact_gradients, with_adamw(partial(torch.optim.Muon, lr=0.01))),
    }[optimizer]

    def run(rank):
        options = (
            {"config": {"optimizer": {"type": "Muon", "params": ADAMW}}}
            if optimizer == "Muon"
            else {"optimizer": case.optimizer}
        )
        engine = start_on_meta(case.model, stage, transport, **options)
        assert engine.module.head.weight is engine.module.embedding.weight
        return engine.full_state_dict(), train_engine(engine, case)

    first, trained = three.run(run)[2]
    assert first["head.weight"].std() > 0.6  # the embedding's initialisation, not the head's
    assert_same_weights(trained, train_plain(case.but(model=partial(loaded, case.model, first)), 3))


class Attending(Block):
    def __init__(self):
        super().__init__()
        self.attention, self.statistics = nn.MultiheadAttention(WIDTH, 1), nn.BatchNorm1d(WIDTH)


def test_values_do_not_depend_on_the_ranks_and_the_user_is_told_once_how_they_were_made(ranks_of):
    def run(rank):
        builder.say_once.cache_clear()
        with mock.patch.object(logging.getLogger("zerofit"), "warning") as warning:
            engines = [start_on_meta(partial(Stack, block=Attending), stage) for stage in (0, 3)]
        assert sum("is not replayed" in call.args[1] for call in warning.call_args_list) == (rank == 0)
        return [engine.full_state_dict() for engine in engines]

    first, *others = (state for size in (1, 2, 3) for state in ranks_of(size).run(run)[-1])
    assert_same_bits(others, [first] * 5)
    assert (
        first["blocks.0.statistics.running_var"].eq(1).all() and first["blocks.0.statistics.num_batches_tracked"] == 0
    )
    assert first["blocks.0.attention.out_proj.bias"].eq(0).all()  # the parent's code ran after the child's
    assert not torch.equal(first["blocks.0.up.weight"], first["blocks.1.up.weight"])


def test_buffer_of_one_value_reaches_the_ranks_that_did_not_make_it(two):
    def run(_rank):
        engine = start_on_meta(lambda: nn.Sequential(nn.Linear(3, 1), nn.BatchNorm1d(1)))
        return engine.module[1].running_var.tolist()

    assert two.run(run) == [[1.0], [1.0]]


def test_a_recurrent_layer_leaves_the_meta_device(two):
    def run(rank):
        engine, inputs = start_on_meta(partial(nn.LSTM, 3, 4)), Turn(0, 0, 0).floats(5, 3)
        plain = loaded(partial(nn.LSTM, 3, 4), engine.full_state_dict())
        torch.testing.assert_close(engine(inputs), plain(inputs))

    two.run(run)


def test_blocks_that_one_parent_initialises_get_different_values(one):
    (state,) = one.run(lambda rank: start_on_meta(partial(nn.Transformer, 8, 2, 2, 2, 12)).full_state_dict())
    assert not torch.equal(state["encoder.layers.0.linear1.weight"], state["encoder.layers.1.linear1.weight"])


@pytest.mark.parametrize("name", ["GPT-2", "Llama", "Mixtral", "T5", "BERT", "ViT", "ResNet", "Whisper"])
def test_hugging_face_model_gets_its_own_initialisation(two, name):
    case = test_transformers.CASES[name]

    def run(rank):
        engine, plain = start_on_meta(case.model), case.build()
        for key, buffer in plain.named_buffers():
            assert torch.equal(engine.module.get_buffer(key), buffer), key
        return engine.full_state_dict(), plain.cpu().state_dict()

    ours, theirs = two.run(run)[1]
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        if len(value.unique()) == 1:
            assert torch.equal(ours[key], value), key
        elif value.numel() > 100:
            assert ours[key].std().item() == pytest.approx(value.std().item(), rel=0.3), key


@pytest.mark.parametrize("layout", ["one file", "folder", "folder with an index", "base model's names"])
@pytest.mark.parametrize("name", ["GPT-2", "Llama"])
def test_weights_are_streamed_in_and_rotary_tables_are_right(two, tmp_path, layout, name):
    case = test_transformers.CASES[name]
    plain = case.build(seed=5)
    plain.save_pretrained(tmp_path, max_shard_size="3KB" if "index" in layout else "1GB")
    if layout == "base model's names":
        renamed = {key.removeprefix(f"{plain.base_model_prefix}."): p.data.cpu() for key, p in plain.named_parameters()}
        save_file(renamed, tmp_path / "model.safetensors")
    path = tmp_path / "model.safetensors" if layout == "one file" else tmp_path

    def run(rank):
        engine = start_on_meta(case.model, weights=path)
        return engine.full_state_dict(), case.loss(engine, Turn(0, 0, 0)).item()

    state, loss = two.run(run)[1]
    assert loss == case.loss(plain, Turn(0, 0, 0)).item()
    assert_same_bits(state, plain.cpu().state_dict())


def test_weights_replace_those_of_a_model_that_has_values(two, tmp_path):
    save_file(expected := Case().build(seed=5).cpu().state_dict(), tmp_path / "w.safetensors")
    assert_same_bits(
        two.run(lambda rank: start(Case().build(), {}, weights=tmp_path / "w.safetensors").full_state_dict())[1],
        expected,
    )


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("missing", "lacks blocks.2.up.bias"),
        ("misshapen", "blocks.2.up.bias has shape (3,)"),
        ("truncated", "model.safetensors is not a readable safetensors file"),
        ("empty folder", "has neither model.safetensors nor"),
        ("index points outside", "points outside its folder"),
    ],
)
def test_bad_weights_file_is_named_on_every_rank(two, tmp_path, damage, message):
    state, file = Stack().state_dict(), tmp_path / "model.safetensors"
    state.pop("blocks.2.up.bias")
    if damage in ("missing", "misshapen", "truncated"):
        save_file(state | ({"blocks.2.up.bias": torch.ones(3)} if damage == "misshapen" else {}), file)
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:-9])
    if damage == "index points outside":
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../b.safetensors"}}))
    assert all(message in raised.message for raised in two.attempt(lambda rank: start_on_meta(Stack, weights=tmp_path)))


@pytest.mark.parametrize("what", ["parameter", "float buffer", "integer buffer", "bool buffer"])
def test_tensor_that_nothing_initialises_is_named_on_every_rank(two, what):
    def model():
        stack = Stack()
        if what == "parameter":
            stack.blocks[1].table = nn.Parameter(torch.ones(3))
        else:
            dtype = {"float": torch.float32, "integer": torch.int64, "bool": torch.bool}[what.split()[0]]
            stack.blocks[1].register_buffer("table", torch.ones(3, dtype=dtype), persistent=False)
        return stack

    assert all(
        "Nothing gives values to blocks.1.table" in raised.message
        for raised in two.attempt(lambda rank: start_on_meta(model))
    )


@pytest.mark.skipif(DEVICE != "cpu", reason="counts host tensors")
@pytest.mark.usefixtures("new_ranks")
def test_no_rank_ever_holds_the_whole_model(three):
    depth, block_bytes = 24, 4 * 2 * 64 * 256

    def run(rank):
        before, peaks, build = live_tensor_bytes(), [], Flat._place

        def measuring(flat, *arguments):
            peaks.append(live_tensor_bytes() - before)
            return build(flat, *arguments)

        with mock.patch.object(Flat, "_place", measuring):
            start_on_meta(partial(Stack, block=partial(Block, 64, 256), depth=depth), optimizer=sgd)
        return max(peaks) / block_bytes

    assert all(depth / 3 < peak < depth / 3 + 3 for peak in three.run(run))
