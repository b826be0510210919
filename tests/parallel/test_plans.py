"""What a tensor-parallel plan may say, and what zerofit says of one."""

from functools import partial

from tests.integrations.test_transformers import build, language, llama
from tests.parallel.test_tensor_parallel import GROUPED, LATE, MLP, even_stack, split
from tests.support.mixtures import whole_experts
from tests.support.parity import Case, assert_matches, start_case
from tests.support.saved_runs import collect_warnings
from zerofit.engine.build import builder


def test_older_styles_in_the_users_plan_match_plain_pytorch(two):
    plan = {"blocks.*.up": "colwise_rep", "blocks.*.down": "rowwise_rep"}
    assert_matches(two, Case(config=split(plan=plan), steps=2), 1, LATE)


def test_older_styles_in_a_models_own_plan_match_plain_pytorch(two):
    def model():
        made = llama()
        older = {"q_proj": "colwise_rep", "k_proj": "colwise_rep", "v_proj": "replicate", "o_proj": "rowwise_rep"}
        made._tp_plan = made.tp_plan | {f"model.layers.*.self_attn.{name}": style for name, style in older.items()}
        assert "rowwise_rep" in made.tp_plan.values()
        return made

    assert_matches(two, Case(model, language, config=split(), steps=2), 3, LATE)


def said_of(ranks, case):
    def run(rank):
        builder.say_once.cache_clear()
        warnings = collect_warnings()
        start_case(case, 0, rank, LATE)
        return "".join(text for text in warnings if "tensor_parallel" in text)

    return ranks.run(run)[0]


@whole_experts
def test_experts_that_stay_whole_are_named_with_the_share(two):
    case = Case(partial(build, "MixtralForCausalLM", **GROUPED, num_local_experts=8), config=split())
    sizes = {name: parameter.numel() for name, parameter in case.build().named_parameters()}
    is_split = [name for name in sizes if any(part in name for part in ("self_attn", "embed_tokens", "lm_head"))]
    said = said_of(two, case)
    assert f"splits only {sum(map(sizes.get, is_split)) / sum(sizes.values()):.0%} of the weights" in said
    assert "model.layers.*.mlp.experts.gate_up_proj (" in said


def test_any_plan_that_leaves_most_whole_is_named_and_no_other(two):
    one_block = {name.replace("*", "0"): style for name, style in MLP.items()}
    assert "blocks.*.up.weight (" in said_of(two, Case(even_stack, config=split(plan=one_block)))
    assert not said_of(two, Case(even_stack, config=split(plan=MLP)))
