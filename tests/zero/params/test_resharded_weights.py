import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from tests.support.models import WIDTH, Block, Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_matches,
    assert_same_bits,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.transports import TRANSPORTS
from zerofit import ConfigError, ZerofitError


def through_a_file(thing):
    torch.save(thing, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_an_overload(model):
    return torch.ops.aten.clone.default(model.head.weight)


READS = {
    "state_dict": lambda model: model.state_dict()["head.weight"],
    "print": lambda model: str(model.head.weight) and model.head.weight,
    "deepcopy": lambda model: copy.deepcopy(model).head.weight,
    "torch.save": lambda model: through_a_file(model).head.weight,
    "pickle": lambda model: pickle.loads(pickle.dumps(model.head.weight)),
    ".data": lambda model: model.head.weight.data,
    "tolist": lambda model: torch.tensor(model.head.weight.tolist()),
    "indexing": lambda model: model.head.weight[:],
    "an operator's overload": through_an_overload,
    "conversion": lambda model: model.head.weight.double().float(),
    "torch.tensor": lambda model: torch.tensor(model.head.weight),
    "as_tensor": lambda model: torch.as_tensor(model.head.weight, dtype=torch.float64).float(),
    "source of a copy": lambda model: torch.empty(3, WIDTH).copy_(model.head.weight),
    "source of .data": lambda model: (
        setattr(other := nn.Parameter(torch.empty(3, WIDTH)), "data", model.head.weight) or other
    ),
    "vector": lambda model: nn.utils.parameters_to_vector([model.head.weight]).view(3, WIDTH),
}
# torch shows these to no subclass. docs/limits.md lists them.
PAST_THE_GUARD = ("torch.tensor", "as_tensor", "source of .data")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("read", READS)
def test_read_on_rank_0_alone_gives_real_values_or_an_immediate_error(two, transport, read):
    def run(rank):
        engine = start_case(Case(), 3, rank, transport)
        trained = train_engine(engine, Case())
        if rank == 0 and transport == "shared":
            assert torch.equal(READS[read](engine.module), trained["head.weight"])
        elif rank == 0 and read in PAST_THE_GUARD:
            assert READS[read](engine.module).isnan().all()
        elif rank == 0:
            with pytest.raises(ZerofitError, match=r"\.weight is sharded.*engine.gathered\(\)"):
                READS[read](engine.module)
        with engine.gathered():
            if rank == 0:
                assert torch.equal(READS[read](engine.module).cpu(), trained["head.weight"])

    two.run(run)


def test_resharded_parameter_answers_questions_about_itself(two):
    def run(rank):
        engine = start_case(Case(), 3, rank, TRANSPORTS[0])
        p = engine.module.head.weight
        assert (p.shape, p.numel(), p.dtype, p.device, p.stride()) == ((3, 7), 21, torch.float32, engine.device, (7, 1))
        assert isinstance(p, nn.Parameter) and p.is_leaf and p.is_contiguous() and torch.zeros_like(p).sum() == 0
        assert "Linear" in str(engine.module.to(engine.device).float())

    two.run(run)


@every_stage
def test_copy_of_the_model_and_a_second_plain_model_are_untouched(two, transport, stage):
    expected = train_plain(Case(), 1)

    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        with engine.gathered():
            twin = copy.deepcopy(engine.module)
            if rank == 0:  # inside, one rank may run the model alone
                assert squares(engine, Turn(0, 0, 0)) == squares(twin, Turn(0, 0, 0))
            torch.distributed.barrier()
        engine.backward(squares(engine, Turn(0, 0, rank)))
        if rank == 0:
            assert_same_bits(train_plain(Case(lambda: twin), 1), expected)
            assert_same_bits(train_plain(Case(), 1), expected)
        engine.step()

    two.run(run)


def test_one_rank_can_run_a_gathered_model_whose_root_has_no_weights(two):
    def run(rank):
        case = Case(lambda: nn.Sequential(*(Block() for _ in range(5))))
        engine = start_case(case, 3, rank, TRANSPORTS[0])
        with engine.gathered():
            if rank == 0:
                assert squares(engine, Turn(0, 0, 0)) == squares(case.build(), Turn(0, 0, 0))
            torch.distributed.barrier()

    two.run(run)


WRITES = {
    "load_state_dict": lambda model, state: model.load_state_dict(state),
    ".data.copy_": lambda model, state: [p.data.copy_(state[name]) for name, p in model.named_parameters()],
    ".data =": lambda model, state: [setattr(p, "data", state[name].clone()) for name, p in model.named_parameters()],
}


@every_stage
@pytest.mark.parametrize(("write", "writers"), [*((write, [0, 1]) for write in WRITES), ("load_state_dict", [1])])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adafactor])
def test_bf16_weights_written_after_initialize_survive_a_step(two, transport, stage, write, writers, optimizer):
    case = Case(optimizer=partial(optimizer, lr=0), steps=1, config={"bf16": {"enabled": True, "auto_cast": True}})

    def run(rank):
        engine, state = start_case(case, stage, rank, transport), case.build(seed=9).bfloat16().state_dict()
        needs_gather = stage == 3 and transport != "shared"
        if needs_gather:
            with pytest.raises(RuntimeError, match=r"engine.gathered\(\)"):
                WRITES[write](engine.module, state)
        with engine.gathered() if needs_gather else torch.no_grad():
            if rank in writers:
                WRITES[write](engine.module, state)
        after = train_engine(engine, case)
        assert all(torch.equal(after[name].bfloat16(), value.cpu()) for name, value in state.items())
        assert (
            squares(engine, Turn(0, 0, 0))
            == case.build(seed=9).bfloat16()(Turn(0, 0, 0).floats(4, WIDTH).bfloat16()).square().mean()
        )

    two.run(run)


@every_stage
def test_weight_written_in_a_block_that_one_rank_skips_matches_or_is_an_error(two, transport, stage):
    def run(stack, x, turn):
        if turn.rank:
            with torch.no_grad():
                stack.blocks[0].up.weight.clamp_(-0.1, 0.1)
            x = stack.blocks[0](x)
        return x

    case = Case(partial(Stack, run), lambda model, turn: model(turn.floats(4, WIDTH), turn).square().mean())
    if stage < 3 or transport == "shared":
        return assert_matches(two, case, stage, transport)
    for raised in two.attempt(lambda rank: train_engine(start_case(case, stage, rank, transport), case)):
        assert "blocks.0.up.weight was written in a forward pass on some ranks only" in raised.message


class Routed(Block):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 1)
        self.register_buffer("angles", torch.rand(WIDTH))

    def forward(self, x):
        return super().forward(x) * (self.router(x.float()).sigmoid() * self.angles).to(x.dtype)


@every_stage
def test_buffers_keep_their_dtype_and_chosen_parameters_stay_fp32(two, transport, stage):
    def case(pattern):
        config = {"bf16": {"enabled": True, "auto_cast": True}, "data_types": {"fp32_parameters": [pattern]}}
        return Case(partial(Stack, block=Routed), config=config)

    def run(rank):
        with pytest.raises(ConfigError, match='"router" matches no parameter'):
            start_case(case("router"), stage, rank, transport)
        engine = start_case(case("*.router.*"), stage, rank, transport)
        block, plain = engine.module.blocks[0], case("").build().blocks[0]
        trained = train_engine(engine, Case())["blocks.0.router.weight"]
        with engine.gathered():
            assert torch.equal(block.router.weight.cpu(), trained) and not torch.equal(
                trained, plain.router.weight.cpu()
            )
        assert block.up.weight.dtype == torch.bfloat16 and torch.equal(block.angles, plain.angles)

    two.run(run)
