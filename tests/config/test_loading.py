import codecs
import functools
import json
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import REPOSITORY
from zerofit import Config, ConfigError
from zerofit.config import load_config, reference
from zerofit.config.batch import resolve_batch
from zerofit.config.section import Kind, kind_of
from zerofit.config.zero import ZeroConfig

CLEAN = {
    "train_batch_size": 16,
    "steps_per_print": 500000000,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.0003, "betas": [0.9, 0.95]}},
}
TEXT = json.dumps(CLEAN, indent=2)
HJSON = """
# no braces, quotes or commas
train_batch_size: 16
steps_per_print: 5e8
bf16: {enabled: true}
zero_optimization: {stage: 3}
optimizer: {
  type: AdamW
  params: {lr: 3e-4, betas: [0.9, 0.95]}
}
"""
SPELLINGS = {
    "utf-8 mark": codecs.BOM_UTF8 + TEXT.encode(),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 without a mark": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "powershell": codecs.BOM_UTF16_LE + HJSON.replace("\n", "\r\n").encode("utf-16-le"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": HJSON.replace("\n", "\r").encode(),
    "no-break spaces": TEXT.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "comments": ("// top\n" + TEXT.replace("16,", "16, # why\n /* so */")).encode(),
    "comment keys": TEXT.replace('"stage"', '"_comment": 1, "_comment": 2, "stage"').encode(),
    "trailing commas": TEXT.replace("3\n", "3,\n").replace("0.95", "0.95,").encode(),
    "5e8": TEXT.replace("500000000", "5e8").encode(),
    "quoted numbers": TEXT.replace("500000000", '"5e8"').replace("0.0003", '"3e-4"').encode(),
    "quoted true": TEXT.replace("true", '"true"').encode(),
    "lower case": TEXT.replace("AdamW", "adamw").encode(),
    "older name": TEXT.replace("bf16", "bfloat16").encode(),
    "hjson": HJSON.encode(),
}


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "ds.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_file_reads_as_the_clean_one_does(file, spelling):
    config = load_config(file(SPELLINGS[spelling]))
    assert config.model_dump() == load_config(CLEAN).model_dump()
    assert (config.steps_per_print, config.optimizer.type, config.optimizer.params.lr) == (5e8, "AdamW", 3e-4)
    assert config.notices() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"fp16": {"enabled": true, "enabled": false}}', "fp16.enabled appears twice, as True and as False"),
        ('{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "Turn one of the two off"),
        ('{"zero_optimization": {"stage": 4}}', "zero_optimization.stage is 4. It should be less than or equal to 3"),
        ('{"zero_optimization": {"stage": true}}', "zero_optimization.stage is true. Use a number"),
        ('{"zero_optimization": 3}', "zero_optimization is 3. Use a section"),
        (
            '{"zero_optimization": {"stge": 3}}',
            "zero_optimization.stge is not a known key. The nearest valid name is stage",
        ),
        ('{"zero_optimization": {"stge": "auto"}}', "zero_optimization.stge is not a known key"),
        ('{"zero_optimisation": {}}', "The nearest valid name is zero_optimization"),
        ('{"stage": 3}', "stage is not a known key. Put stage inside zero_optimization"),
        ('{"zero_optimization.stage": 3}', "Put stage inside zero_optimization"),
        ('{"fp16": {"gradient_clipping": 1}}', "Put gradient_clipping at the top level"),
        ('{"train_batch_size": 2.5}', "train_batch_size is 2.5. Use a whole number"),
        ('{"gradient_clipping": "nan"}', "gradient_clipping is"),
        ('{"bf16": {"enabled": "maybe"}}', 'bf16.enabled is "maybe". Use true or false'),
        ('{"bf16": {}, "bfloat16": {}}', "It is another name for bf16"),
        (
            '{"optimizer": {"type": "Adom"}}',
            'optimizer.type is "Adom". zerofit does not offer this. Use one of Adam, AdamW',
        ),
        ('{"optimizer": {"typ": "Adam"}}', "optimizer.typ is not a known key"),
        ('{"optimizer": {"type": "SGD", "params": {"betas": 1}}}', "optimizer.params.betas is not a known key"),
        ('{"optimizer": {"type": "Adam", "params": {"lr": -1}}}', "optimizer.params.lr is -1"),
        ('{"scheduler": {"type": "WarmupDecayLR"}}', "scheduler.params.total_num_steps is missing"),
        ('{"amp": {"enabled": true}}', "zerofit does not offer this. Use bf16"),
        ('{"train_batch_size": 8', "line 1"),
        ('{"train_batch_size": 8 /* open', "JSON or Hjson"),
        ("", "holds no settings"),
        ("[1]", "holds no settings"),
        pytest.param('{"a":' * 33 + "1" + "}" * 33, "nested more than 32 deep", id="deep"),
        pytest.param("[" * 100_000, "nested more than 32 deep", id="very deep"),
        pytest.param("{}" + " " * 2**20, "larger than 1 MiB", id="large"),
        (b'{"a": "\xff\xfe"}', "Save it as UTF-8"),
    ],
)
def test_error_names_the_file_and_says_what_to_do(file, text, message):
    path = file(text)
    with pytest.raises(ConfigError) as raised:
        load_config(path)
    assert str(raised.value).startswith(str(path)) and message in str(raised.value)


def test_all_faults_are_reported_at_once():
    with pytest.raises(ConfigError) as raised:
        load_config({"train_batch_size": 0, "fp16": {"hysteresis": "x"}})
    assert len(str(raised.value).splitlines()) == 2


def test_a_bad_item_of_a_list_is_the_only_fault_reported():
    with pytest.raises(ConfigError, match=r"^[^\n]*warmup_max_lr\.1 is -1\. [^\n]*$"):
        load_config({"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": [1, -1]}}})


def test_keys_without_effect_are_named():
    config = load_config({"my_tool": 1, "zero_optimization": {"overlap_comm": True, "max_live_parameters": "auto"}})
    leftovers, hints = config.notices()
    assert leftovers.endswith("ignored: my_tool")
    assert hints.endswith("zero_optimization: overlap_comm, max_live_parameters")
    assert config.unfilled_keys() == []


def test_many_hints_are_all_named_on_short_lines():
    keys = [name for name, field in ZeroConfig.keys().items() if kind_of(field) is Kind.HINT]
    (notice,) = load_config({"zero_optimization": dict.fromkeys(keys, 0), "dump_state": True}).notices()
    assert max(map(len, notice.splitlines())) <= 100 and notice.count("zero_optimization") == 1
    assert set(re.findall(r"\w+", notice)) >= {*keys, "dump_state"}


def words(count):
    return {f"word{index}": index for index in range(count)}


def doubled(times):
    """Few objects, which unfold to very many."""
    return functools.reduce(lambda inner, _: [inner, inner], range(times), [])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: words(50_000), "holds more than 10,000 values"),
        (lambda: words(501), "has more than 500 unknown keys: 'word0', .* and 496 more"),
        (lambda: {"fp16": words(9_000)}, "fp16.word19 is not a known key.*\n.*more faults than these 20"),
        (lambda: {"monitor": {"trace_ranks": [-1] * 9_000}}, "more faults than these 20"),
        (lambda: {"monitor": {"trace_ranks": range(10**12)}}, "holds more than 10,000 values"),
        (lambda: {"timers": doubled(30)}, "holds more than 10,000 values"),
        (lambda: {"fp16": {"stage" * 10**5: 1}}, "longer than 1,000 characters"),
    ],
)
def test_oversized_config_is_refused_in_a_few_lines(make, message):
    with pytest.raises(ConfigError, match=message) as raised:
        load_config(make())
    assert len(str(raised.value)) < 3000


def test_config_at_the_limits_is_read():
    config = load_config(words(500) | {"monitor": {"trace_steps": [1, 2], "trace_ranks": list(range(9_495))}})
    assert len(config.monitor.trace_ranks) == 9_495 and "word499" in config.notices()[0]


@pytest.mark.parametrize("off", [{"enabled": False, "opt_level": "O1"}, {"enabled": "false"}, {}, False, None])
def test_refused_feature_is_accepted_while_it_is_off(off):
    assert load_config({"amp": off}).notices() == []


def test_auto_values_are_listed_as_unfilled():
    scheduler = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}
    config = load_config({"train_batch_size": "auto", "bf16": {"enabled": "Auto"}, "scheduler": scheduler})
    assert config.unfilled_keys() == ["train_batch_size", "scheduler.params.total_num_steps", "bf16.enabled"]


def test_config_survives_a_round_trip_through_plain_data():
    config = load_config(CLEAN)
    assert Config(**config.model_dump()).model_dump() == config.model_dump()


def test_defaults_are_deepspeeds():
    config = load_config({"optimizer": {"type": "AdamW"}})
    assert (config.gradient_clipping, config.optimizer.params.weight_decay, config.zero_optimization.stage) == (1, 0, 0)


@given(st.integers(1, 64), st.integers(1, 64), st.integers(1, 64), st.integers(0, 3))
def test_any_two_batch_sizes_give_the_third(micro, accumulation, ranks, left_out):
    sizes = [micro * accumulation * ranks, micro, accumulation]
    resolved = resolve_batch(*(None if at == left_out else size for at, size in enumerate(sizes)), ranks)
    assert [resolved.total, resolved.micro, resolved.accumulation] == sizes


def test_one_batch_size_alone_means_no_accumulation():
    assert resolve_batch(8, None, None, 2) == resolve_batch(None, 4, None, 2) == resolve_batch(8, 4, 1, 2)


def test_wrong_batch_product_shows_the_sum():
    with pytest.raises(ConfigError, match=r"\(48\) is not micro-batch \(5\) x accumulation \(2\) x ranks \(4\) = 40"):
        resolve_batch(48, 5, 2, 4)
    with pytest.raises(ConfigError, match=r"not a multiple of micro-batch \(5\) x ranks \(4\) = 20.\nUse 40 or 60"):
        resolve_batch(48, 5, None, 4)


def test_schema_accepts_good_configs_and_marks_bad_ones():
    schema = json.loads(json.dumps(reference.json_schema()))
    jsonschema.Draft202012Validator.check_schema(schema)
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    assert is_valid(CLEAN) and is_valid({"train_batch_size": "auto", "_comment": "", "bf16": {"enabled": "auto"}})
    assert not is_valid({"zero_optimization": {"stage": 4}})
    assert not is_valid({"train_batch_size": 0})
    assert not is_valid({"zero_optimization": {"stge": 1}})
    assert not is_valid({"optimizer": {"type": "SGD", "params": {"betas": [0.9, 0.9]}}})


def test_config_reference_is_current():
    assert (REPOSITORY / "docs/config-reference.md").read_text() == reference.markdown(), "run `make docs`"


def test_a_section_is_off_when_every_switch_inside_it_is():
    part = {"shared_parameters": {"enabled": False, "rounding": "nearest"}, "different_groups": {"one": {"bits": 8}}}
    assert not load_config({"compression_training": {"weights": part}, "steps_per_print": float("inf")}).notices()
    with pytest.raises(ConfigError, match=r"compression_training is .* does not offer"):
        load_config({"compression_training": {"weights": part, "pruning": {"enabled": True}}})


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"hybrid_engine": {"enabled": True}}, "hybrid_engine is"),
        ({"optimizer": {"type": "OneBitAdam"}}, 'optimizer.type is "OneBitAdam"'),
    ],
)
def test_a_deepspeed_feature_that_is_asked_for_is_refused_by_name(settings, named):
    with pytest.raises(ConfigError, match=f"{named}.*does not offer"):
        load_config(settings)


def test_a_dotted_key_counts_unless_its_section_has_the_same_one():
    zero = {"stage": 3, "param_persistence_threshold": 7}
    dotted = {
        "zero_optimization.stage3_param_persistence_threshold": 9,
        "zero_optimization.model_persistence_threshold": 2,
    }
    config = load_config({"zero_optimization": zero} | dotted)
    assert (
        config.zero_optimization.param_persistence_threshold,
        config.zero_optimization.model_persistence_threshold,
    ) == (7, 2)
    assert "ignored: zero_optimization.stage3_param_persistence_threshold" in " ".join(config.notices()[0].split())
