from pathlib import Path

import pytest

from arbor.config.loading import load_config
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput

CLEAN = (
    "storage_path: ~/runs\ninference:\n  gpu_ids: [0]\ntraining:\n  defaults:\n    learning_rate: 0.00001\n"
)


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "arbor.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "arbor.yaml")

    return load


@pytest.mark.parametrize(
    ("old", "new"), [("\n", "\r\n"), ("[0]", "0"), ("[0]", "'0,'"), ("[0]", '" 0 "'), ("0.00001", "1e-5")]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_type_and_save_it_reads_like_a_clean_one(load, old, new, encoding):
    config = load(CLEAN.replace(old, new), encoding)
    assert config == load(CLEAN)
    assert config.storage_path == (Path.home() / "runs").resolve()


@pytest.mark.parametrize("text", ["", "# nothing\n", "inference:\ntraining:\n  defaults:\n"])
def test_empty_files_and_sections_are_the_defaults(load, text):
    assert load(text).model_dump() == ServerConfig().model_dump()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("inferense: {}", "inferense: unknown key .did you mean inference"),
        (
            "training: {defaults: {learning_rat: 1}}",
            "training.defaults.learning_rat: unknown key .did you mean learning_rate",
        ),
        ("colour: red", "colour: unknown key$"),
        ("inference: {gpu_ids: one}", "inference.gpu_ids"),
        ("inference: {gpu_ids: '0,0'}", "inference.gpu_ids: names a GPU twice"),
        ("dtype: float32\ndtype: bfloat16", "dtype is set twice"),
        ("training:\n\tgpu_ids: 0", "line 2"),
        ("api_keys: {alice: 0123}", 'api_keys: each entry must be `name: "key"`'),
        ("api_keys: {alice: a b}", "printable ASCII without spaces"),
        ("api_keys: {alice: k, bob: k}", "two users have the same key"),
        ("storage_path: ~no-such-user/a", "~no-such-user"),
        ("api_keys: {alice: 2024-13-45}", "month"),
        ("timeouts: {idle: 30m}", "timeouts.idle"),
        ("- a list", "valid dictionary"),
    ],
)
def test_a_wrong_file_names_the_cause(load, text, cause):
    with pytest.raises(InvalidInput, match=rf"(?s)arbor\.yaml: .*{cause}"):
        load(text)


def test_only_lora_gives_an_adapter():
    adapter = RunOptions(lora=True).adapter
    assert (adapter.r, adapter.lora_alpha, RunOptions().adapter) == (16, 64, None)


@pytest.mark.parametrize(
    "file", sorted(Path(__file__).parents[2].glob("configs/*.yaml")), ids=lambda file: file.name
)
def test_the_example_configs_load(file):
    assert load_config(file).training.defaults.lora


def test_the_files_of_both_old_arbor_generations_load(load):
    config = load("inference:\n  gpu_ids: '0'\n\ntraining:\n  gpu_ids: '1, 2'\n  accelerate_config: null\n")
    assert (config.inference.gpu_ids, config.training.gpu_ids) == ([0], [1, 2])
    assert load("storage_path: ~/.arbor/storage\ninactivity_timeout: 30\n").storage_path.name == "storage"


def test_accelerates_file_decides_what_arbors_leaves_open(load, tmp_path):
    accelerate = tmp_path / "accelerate.yaml"
    accelerate.write_text(
        "distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: 2,3\nmixed_precision: no\n"
        "fsdp_config: {fsdp_sharding_strategy: FULL_SHARD}"
    )
    config = load(f"training: {{accelerate_config: {accelerate}}}")
    assert (config.training.processes, config.training.gpu_ids, config.dtype) == (2, [2, 3], "float32")
    config = load(f"dtype: bfloat16\ntraining: {{accelerate_config: {accelerate}, gpu_ids: 1}}")
    assert (config.training.processes, config.training.gpu_ids, config.dtype) == (None, [1], "bfloat16")
    accelerate.write_text("distributed_type: DEEPSPEED\n")
    with pytest.raises(InvalidInput, match=r"accelerate\.yaml: distributed_type"):
        load(f"training: {{accelerate_config: {accelerate}}}")


def test_accelerates_fsdp_file_is_honoured_or_refused_by_name(load, tmp_path):
    def with_fsdp(settings):
        (file := tmp_path / "accelerate.yaml").write_text(f"distributed_type: FSDP\nfsdp_config: {settings}")
        return load(f"training: {{accelerate_config: {file}}}").training

    training = with_fsdp("{fsdp_version: 2, fsdp_activation_checkpointing: true, fsdp_state_dict_type: x}")
    assert training.fsdp
    assert training.defaults.gradient_checkpointing
    for settings, key in {
        "{fsdp_version: 1}": "version",
        "{fsdp_version: 2, fsdp_offload_params: true}": "offload",
    }.items():
        with pytest.raises(InvalidInput, match=f"fsdp_config.fsdp_{key}"):
            with_fsdp(settings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("training: {machines: 2, processes: 2}", "need ray.address"),
        ("ray: {address: auto}", "database_path must name a file"),
        ("ray: {address: 'ray://head:10001'}", "the head's HOST:PORT"),
        ("ray: {address: auto, worker_resources: {GPU: 2}}", "GPUs follow from"),
        ("ray: {address: auto}\ninference: {gpu_ids: 0}", "instead of gpu_ids"),
        ("ray: {address: auto}\ntraining: {machines: 2, processes: 3}", "a multiple of"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(load, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        load(text)


@pytest.mark.parametrize("text", ["[a/b, ~/c]", "a/b, ~/c", "'a/b,~/c,'", "\n- a/b\n- ~/c"])
def test_models_can_be_a_list_or_one_line(load, text):
    assert load(f"models: {text}").models == ["a/b", "~/c"]


@pytest.mark.parametrize(
    "keys",
    ["{a: 'secret", "[secret]", "secret", "{a:secret}", "{a: !secret }", "{a: *secret}", "{a: $secret}"],
)
def test_a_wrong_file_does_not_give_a_key_away(load, keys):
    with pytest.raises(InvalidInput) as error:
        load(f"api_keys: {keys}")
    assert "secret" not in str(error.value).rpartition("arbor.yaml")[2]
