"""Experts in checkpoints, exports and weight files, and wherever else a script reads or writes them."""

import copy
import gc
from unittest import mock

import pytest
import torch
import transformers

from tests.integrations.kit import on_meta, refusal, tensors_in
from tests.support.language_models import RECOMPUTED, padded, with_lora
from tests.support.mixtures import FAMILIES, experts_on, family_case, mixture_case, with_size
from tests.support.parity import (
    Turn,
    adamw,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE, start
from tests.support.transports import LATE
from zerofit.engine.engine import insides_of
from zerofit.integrations.hugging_face.conversions import Conversion
from zerofit.parallel.expert.local import Graph

STACK = "blocks.1.experts.up"


@pytest.mark.parametrize(
    ("saved", "loaded"), [((4, 3), (2, 1)), ((2, 0), (4, 2)), ((2, 3), (1, 3)), ((1, 2), (4, 3))], ids=str
)
def test_a_checkpoint_from_the_middle_of_a_step_goes_on_at_another_size_and_stage(four, tmp_path, saved, loaded):
    case = mixture_case(2, optimizer=adamw, accumulation=2, steps=3)

    def micro_batch(engine, rank, micro):
        engine.backward(squares(engine, Turn(1, micro, rank)))
        engine.step()

    def run(rank):
        engine = start_case(with_size(case, saved[0]), saved[1], rank, LATE)
        train_engine(engine, case, [0])
        micro_batch(engine, rank, 0)
        engine.save_checkpoint(tmp_path)
        engine.destroy()
        engine = start_case(with_size(case, loaded[0]), loaded[1], rank + 7, LATE)
        engine.load_checkpoint(tmp_path)
        micro_batch(engine, rank, 1)
        return train_engine(engine, case, [2])

    assert_same_weights(four.run(run)[0], train_plain(case, 4))


def test_a_checkpoint_loads_on_fewer_ranks(four, one, tmp_path):
    case = mixture_case(4, optimizer=adamw)

    def state_of(engine):
        return engine.full_state_dict(), engine.optimizer.state_dict()["state"]

    def save(rank):
        train_engine(engine := start_case(case, 3, rank, LATE), case)
        engine.save_checkpoint(tmp_path)
        return state_of(engine)

    def load(_rank):
        (engine := start_case(with_size(case, 1), 0, 5, LATE)).load_checkpoint(tmp_path)
        return state_of(engine)

    expected = four.run(save)[0]
    assert_same_bits(one.run(load)[0], expected)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_rank_reads_only_its_experts_and_the_export_is_the_hubs_file(four, tmp_path, family, stage):
    case, hub = family_case(family, 2), tmp_path / "hub"
    (model := case.build()).save_pretrained(hub)
    kind, stored = type(model), tensors_in(hub)

    def run(_rank):
        read, apply, skeleton = [], Conversion.apply, on_meta(kind, hub)

        def spy(conversion, tensors):
            read.extend(each.numel() for key, each in tensors.items() if ".experts." in key and not each.is_meta)
            return apply(conversion, tensors)

        with mock.patch.object(Conversion, "apply", spy):
            engine = start(skeleton, experts_on(2, zero_optimization={"stage": stage}), weights=hub)
        engine.export(tmp_path / "export")
        return sum(read)

    half = sum(each.numel() for key, each in stored.items() if ".experts." in key) // 2
    assert four.run(run) == [half, half, 0, 0]
    assert_same_bits(tensors_in(tmp_path / "export"), stored)


def test_a_model_on_meta_gets_the_same_values_at_any_size(two):
    config = family_case("mixtral", 2).build().config

    def run(_rank):
        states = []
        for size in (1, 2):
            torch.manual_seed(0)
            with torch.device("meta"):
                model = transformers.MixtralForCausalLM(config)
            states.append(start(model, experts_on(size, zero_optimization={"stage": 3})).full_state_dict())
        return states

    assert_same_bits(*two.run(run)[1])


@every_stage
def test_inside_gathered_one_rank_can_run_copy_save_and_write_all_experts(four, tmp_path, stage):
    case, name = family_case("mixtral", 2), "model.layers.1.mlp.experts.down_proj"

    def edited():
        (model := case.model()).get_parameter(name).data[1:].mul_(2)
        return model

    def run(rank):
        engine, loss = start_case(case, stage, rank, LATE), None
        with engine.gathered():
            if rank == 0:
                engine.module.save_pretrained(tmp_path)
            if rank == 2:
                loss = [each(**padded(Turn(0, 0, 0))).loss.item() for each in (engine, copy.deepcopy(engine.module))]
                engine.module.get_parameter(name).detach()[1:].mul_(2)
        return loss, train_engine(engine, case)

    losses, weights = four.run(run)[2]
    assert losses == pytest.approx([case.build()(**padded(Turn(0, 0, 0))).loss.item()] * 2)
    assert_same_weights(weights, train_plain(case.but(model=edited), 4))
    assert_same_bits(
        transformers.MixtralForCausalLM.from_pretrained(tmp_path).to(DEVICE).state_dict(), case.build().state_dict()
    )


@pytest.mark.parametrize("stage", [2, 3])
def test_a_part_is_never_taken_for_all_experts(two, tmp_path, stage):
    case = mixture_case(2)

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        stack, messages = engine.module.get_parameter(STACK), []
        messages.append(refusal(lambda: torch.save(engine.module.state_dict(), tmp_path / f"{rank}.pt")))
        messages += [refusal(stack.norm), refusal(copy.deepcopy, engine.module)]
        engine.backward(squares(engine, Turn(0, 0, rank)))
        messages.append(refusal(stack.grad.sum))
        with engine.gathered():
            messages.append(refusal(engine.full_state_dict))
            messages.append(refusal(squares(engine.module.blocks[0], Turn(0, 0, rank)).backward))
        return messages

    saved, norm, copied, gradient, inside, backward = two.run(run)[0]
    assert all("engine.gathered()" in message for message in (saved, norm, copied, inside, backward))
    assert "expert-parallel group" in gradient and "full_tensor" in gradient


def test_an_adapter_can_be_saved_by_one_rank(two, tmp_path):
    case = family_case("mixtral", 2)
    case = case.but(model=lambda base=case.model: with_lora(base(), ["q_proj"]))

    def run(rank):
        weights = train_engine(engine := start_case(case, 2, rank, LATE), case)
        if not rank:
            engine.module.save_pretrained(tmp_path / "adapter")
        engine.export(tmp_path / "merged", merge_adapters=True)
        return weights

    weights = two.run(run)[0]
    adapter = {name.replace(".default", ""): value for name, value in weights.items() if "lora_" in name}
    assert_same_bits(tensors_in(tmp_path / "adapter", "adapter_model.safetensors"), adapter)
    merged = transformers.MixtralForCausalLM.from_pretrained(tmp_path / "merged").state_dict()
    stack = "model.layers.0.mlp.experts.gate_up_proj"
    assert_same_bits(merged[stack], weights[f"base_model.model.{stack}"])


@every_stage
def test_the_gradient_and_its_norm_are_the_mean_over_all_ranks(four, stage):
    case = mixture_case(2, clip=0.0)

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        engine.backward(squares(engine, Turn(0, 0, rank)))
        return engine.full_tensor(STACK, "gradient").cpu(), torch.nn.utils.clip_grad_norm_(
            engine.parameters(), 1e9
        ).cpu()

    model = case.build()
    (sum(squares(model, Turn(0, 0, rank)) for rank in range(4)) / 4).backward()
    expected = model.get_parameter(STACK).grad.cpu(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).cpu()
    torch.testing.assert_close(four.run(run)[3], expected)


def test_a_second_engine_takes_the_parts_that_the_first_has_left_or_says_why_not(two):
    case = mixture_case(2, optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1))

    def run(rank):
        train_engine(engine := start_case(case, 1, rank, LATE), case, [0])
        model, again = engine.module, case.but(model=lambda: model)
        engine.destroy()
        messages = refusal(squares, model, Turn(0, 0, 0)), refusal(start_case, with_size(again, 1), 1, rank, LATE)
        return messages, train_engine(start_case(again, 3, rank, LATE), case, [1, 2])

    (forward, other_size), weights = two.run(run)[1]
    assert "expert-parallel group" in forward and "Set expert_parallel.size to 2 again" in other_size
    assert_same_weights(weights, train_plain(case, 2))


@every_stage
def test_the_plan_knows_the_bytes_and_a_rank_holds_its_share_of_the_experts(four, stage):
    case = family_case("mixtral", 2, intermediate_size=512).but(optimizer=adamw, steps=1)

    def run(rank):
        train_engine(engine := start_case(case, stage, rank, LATE), case)
        return {row.kind: row for row in engine.memory_report().rows}

    rows, everything = four.run(run)[1], sum(parameter.nbytes for parameter in case.build().parameters())
    assert all(row.measured == pytest.approx(row.planned, rel=0.02) for row in rows.values() if DEVICE == "cpu")
    assert rows["weights"].measured == pytest.approx(everything / (4 if stage == 3 else 2), rel=0.05)


@pytest.mark.parametrize("stage", [1, 3])
def test_the_experts_graph_goes_with_the_models_and_keeps_no_block_gathered(two, stage):
    case = mixture_case(2)

    def run(rank):
        def graphs():
            return sum(type(each) is Graph for each in gc.get_objects())

        engine, counts = start_case(case, stage, rank, LATE), []
        gc.disable()
        try:
            loss = squares(engine, Turn(0, 0, rank))
            counts += [graphs(), sum(unit.is_retained for unit in insides_of(engine).model.table.units if stage == 3)]
            engine.backward(loss)
            counts.append(graphs())
            squares(engine, Turn(0, 0, rank))
            return [*counts, graphs()]
        finally:
            gc.enable()

    assert two.run(run) == [[3, 0, 0, 0]] * 2


def test_the_monitor_reports_how_unevenly_tokens_fall(four):
    case = mixture_case(2, {"monitor": {"every_steps": 1}, "activation_checkpointing": {"enabled": True}})

    def run(rank):
        engine = start_case(case, 3, rank, LATE)
        for chosen in ([0, 1], [0, 3] if rank else [0, 1]):
            routing = torch.tensor([chosen] * 4, device=DEVICE)
            hooks = [
                block.experts.register_forward_pre_hook(lambda _, args, routing=routing: (args[0], routing))
                for block in engine.module.blocks
            ]
            engine.backward(squares(engine, Turn(0, 0, rank)))
            engine.step()
            for hook in hooks:
                hook.remove()
        return engine.monitor.latest, engine.tokens_per_expert()["blocks.0.experts"].tolist()

    record, counts = four.run(run)[1]
    assert counts == [8, 4, 0, 4]
    # In the last step the experts got 16, 4, 0 and 12 tokens.
    assert [record[f"experts/{name}"] for name in ("imbalance", "rank_imbalance", "idle")] == [2.0, 1.25, 0.25]


def test_the_experts_flops_count_once_wherever_they_run(two):
    counting = {"flops_profiler": {"enabled": True}, "monitor": {"every_steps": 1}}

    def flops(rank, size, implementation):
        case = family_case("mixtral", size, counting | RECOMPUTED, experts_implementation=implementation)
        train_engine(engine := start_case(case, 2, rank, LATE), case, [0])
        return engine.monitor.latest["flops_per_step"]

    plain, grouped, split = two.run(
        lambda rank: [flops(rank, *each) for each in [(1, "eager"), (1, "grouped_mm"), (2, "grouped_mm")]]
    )[0]
    assert plain == grouped == split
