"""An export against what `save_pretrained` writes. test_architectures.py has the names and shapes."""

import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.integrations.kit import export_with_command, files_in, json_in, lora, saved, slow, started, tensors_in
from tests.support.architectures import model_class, trained_model
from tests.support.parity import assert_same_bits
from tests.support.ranks import after_task
from tests.support.saved_runs import edit_manifest
from zerofit.checkpoint.export.from_checkpoint import export_checkpoint
from zerofit.checkpoint.io.reader import read_checkpoint
from zerofit.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")
LLAMA, MIXTRAL = "LlamaForCausalLM", "MixtralForCausalLM"
ADAPTER = "adapter_model.safetensors"


def save_and_export(ranks, folder, build, config=None, **options):
    """The engine's export, in `out`, is checked to equal the command's. Rank 0 leaves its plain model in `plain`."""

    def run(rank):
        model = build()
        if rank == 0:
            getattr(model, "_orig_mod", model).save_pretrained(folder / "plain")
        engine = started(model, config)
        engine.save_checkpoint(folder / "run", "tag", **options)
        engine.export(folder / "out", **options)

    ranks.run(run)
    flags = ["--exclude-frozen-parameters"] if options else []
    export_with_command(folder / "run", folder / "offline", *flags)
    assert files_in(folder / "offline") == files_in(folder / "out")


@pytest.mark.parametrize("how", [slow("compiled"), "tensor parallel"])
def test_a_wrapped_or_split_model_is_saved_as_the_plain_one(two, tmp_path, how):
    if how == "compiled":
        save_and_export(two, tmp_path, lambda: torch.compile(trained_model(MIXTRAL)))
    else:
        save_and_export(two, tmp_path, lambda: trained_model("GPTNeoXForCausalLM"), {"tensor_parallel": {"size": 2}})
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "plain"))


def test_a_checkpoint_without_recipes_and_a_request_for_own_names_give_the_state_dict(one, tmp_path):
    save_and_export(one, tmp_path, lambda: trained_model(MIXTRAL))
    expected = dict(trained_model(MIXTRAL).state_dict())
    own = tmp_path / "own"
    read_checkpoint(tmp_path / "run", None, lambda reader: export_checkpoint(reader, own, None, False, own_names=True))
    assert_same_bits(tensors_in(own), expected)

    edit_manifest(tmp_path / "run/tag", lambda manifest: [manifest["hugging_face"].pop(k) for k in ("tensors", "code")])
    export_with_command(tmp_path / "run", tmp_path / "old")
    assert_same_bits(tensors_in(tmp_path / "old"), expected)


def test_a_manifest_can_neither_name_a_file_elsewhere_nor_read_past_a_tensor(one, tmp_path, capsys):
    save_and_export(one, tmp_path, lambda: trained_model(LLAMA))
    past = {"of": "model.norm.weight", "shape": [32], "strides": [1], "offset": 1}
    for change, message in [
        ({"code": {"../outside.py": ""}}, "not the name of a Python file"),
        ({"code": {str(tmp_path / "outside.py"): ""}}, "not the name of a Python file"),
        ({"code": {"model.safetensors": ""}}, "not the name of a Python file"),
        ({"code": {}, "tensors": {"a": past}}, "reaches past its tensor"),
        ({"tensors": {"a": "rank0/record"}}, "not made of the model's tensors"),
    ]:
        edit_manifest(tmp_path / "run/tag", lambda manifest, change=change: manifest["hugging_face"].update(change))
        assert main(["checkpoint", "export", str(tmp_path / "run/tag"), str(tmp_path / "refused")]) == 1
        assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("refused/*")) and not (tmp_path / "outside.py").exists()


SOURCES = {
    "config.json": '{"model_type": "gate", "auto_map": {"AutoConfig": "settings.Gated", "AutoModel": "network.Gate"}}',
    "settings.py": "import transformers\nclass Gated(transformers.PreTrainedConfig):\n    model_type = 'gate'\n",
    "sizes.py": "WIDTH = 3  # größe\r\n",
    "network.py": """
import torch, transformers
from .settings import Gated
from .sizes import WIDTH
class Gate(transformers.PreTrainedModel):
    config_class = Gated
    def __init__(self, config):
        super().__init__(config)
        self.gate = torch.nn.Linear(WIDTH, WIDTH)
        self.post_init()
""",
}


def test_a_model_with_its_own_code_is_exported_with_that_code(one, tmp_path):
    (source := tmp_path / "source").mkdir()
    for name, text in SOURCES.items():
        (source / name).write_bytes(text.encode())

    def build():
        import transformers

        patch = after_task(pytest.MonkeyPatch.context())
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
        patch.setattr(sys, "path", list(sys.path))
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=True)
        return transformers.AutoModel.from_config(config, trust_remote_code=True)

    save_and_export(one, tmp_path, build)
    shutil.rmtree(tmp_path / "modules")
    export_with_command(tmp_path / "run", tmp_path / "later")
    ours, theirs = files_in(tmp_path / "later"), files_in(tmp_path / "plain")
    assert ours.keys() == theirs.keys() and all(ours[name] == theirs[name] for name in SOURCES if ".py" in name)
    assert json_in(tmp_path / "later/config.json") == json_in(tmp_path / "plain/config.json")


def resized(model):
    model.resize_token_embeddings(170, mean_resizing=False)
    return model


def with_prompt(model):
    import peft

    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


ADAPTERS = {
    "plain": lora(target_modules=["q_proj"]),
    "resized embeddings": lambda model: lora(target_modules=["q_proj"])(resized(model)),
    "adapted embeddings": lora(target_modules=["q_proj", "embed_tokens"]),
    "prompt": with_prompt,
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_has_the_tensors_that_peft_saves(one, tmp_path, kind):
    saved(LLAMA, tmp_path / "base")

    def build():
        return ADAPTERS[kind](model_class(LLAMA).from_pretrained(tmp_path / "base"))

    save_and_export(one, tmp_path, build, exclude_frozen_parameters=True)
    adapter = load_file(tmp_path / "out" / ADAPTER)
    assert_same_bits(adapter, load_file(tmp_path / "plain" / ADAPTER))
    assert any("embed_tokens" in key for key in adapter) == ("embeddings" in kind)
