"""A job, from its file on, has the losses and the weights of TRL's trainers."""

import datasets
import peft
import pytest
import trl

from tests import tiny
from tests.jobs import chat, final_of, finished, preferences, steps_of, submit
from tests.servers import weights_in
from tests.training import relative_error

STEPS, RATE = 3, 2e-3
# The same text as tiny.CHATML, with the marks by which TRL finds the assistant's tokens.
MARKED = tiny.CHATML.replace(
    "{{ message.content }}<|im_end|>\n",
    "{% if message.role == 'assistant' and message.weight != 0 %}"
    "{% generation %}{{ message.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ message.content }}<|im_end|>{% endif %}{{ '\n' }}",
)


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture(params=["adapter", "full"])
def start(request, llama, tmp_path):
    """What a job begins from, and the same for TRL."""
    if request.param == "full":
        return llama, tiny.load(llama), {"lora": False, "learning_rate": RATE}
    tiny.make_adapter(folder := tmp_path / "adapter", llama)
    return (
        folder,
        peft.PeftModel.from_pretrained(tiny.load(llama), folder, is_trainable=True),
        {"learning_rate": RATE},
    )


def train_trl(kind, config, model, rows, folder, **settings):
    """Each step is the whole data set, so that its order does not matter."""
    arguments = config(
        str(folder),
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        learning_rate=RATE,
        max_steps=STEPS,
        per_device_train_batch_size=len(rows),
        per_device_eval_batch_size=len(rows),
        **settings,
    )
    data, tokenizer = datasets.Dataset.from_list(rows), tiny.make_tokenizer(MARKED)
    trainer = kind(model, args=arguments, train_dataset=data, eval_dataset=data, processing_class=tokenizer)
    trainer.train()
    return trainer.state.log_history[:STEPS], trainer.evaluate()["eval_loss"]


def assert_agrees(server, job, model, logged, validation_loss, names):
    steps = steps_of(server, finished(server, job).id)
    for ours, theirs in names.items():
        assert [step[ours] for step in steps] == pytest.approx([step[theirs] for step in logged], 1e-4, 1e-6)
    assert steps[-1]["loss"] < steps[0]["loss"]
    assert steps[-1]["validation_loss"] == pytest.approx(validation_loss, 1e-3)
    weights, theirs = weights_in(final_of(server, job)), model.state_dict()
    expected = {
        name: theirs[name.replace(".weight", ".default.weight") if "lora" in name else name]
        for name in weights
    }
    assert relative_error(weights, expected) < 1e-4


def test_supervised_equals_trls_sft(server, start, tmp_path):
    folder, model, options = start
    conversations = [
        chat("hello", "the quick brown fox"),
        [{"role": "system", "content": "lazy"}, *chat("question", "dog", "and?", "jumps over every dog")],
        chat("question", "not this one", "again", "but this"),
    ]
    conversations[2][1]["weight"] = 0
    lines = [{"messages": messages} for messages in conversations]
    job = submit(server, folder, lines, validation=lines, options=options, n_epochs=STEPS)
    rows = [{"messages": [{"weight": 1} | message for message in messages]} for messages in conversations]
    outcome = train_trl(trl.SFTTrainer, trl.SFTConfig, model, rows, tmp_path, assistant_only_loss=True)
    assert_agrees(server, job, model, *outcome, {"loss": "loss", "grad_norm": "grad_norm"})


def test_dpo_equals_trls(server, start, tmp_path):
    folder, model, options = start
    lines, render = preferences(5), tiny.make_tokenizer().apply_chat_template
    job = submit(server, folder, lines, "dpo", lines, options, n_epochs=STEPS, beta=0.05)
    rows = [
        {
            "prompt": render(line["input"]["messages"], add_generation_prompt=True, tokenize=False),
            "chosen": line["preferred_output"][0]["content"],
            "rejected": line["non_preferred_output"][0]["content"],
        }
        for line in lines
    ]
    outcome = train_trl(trl.DPOTrainer, trl.DPOConfig, model, rows, tmp_path, beta=0.05)
    assert_agrees(
        server, job, model, *outcome, {"loss": "loss", "grad_norm": "grad_norm", "margin": "rewards/margins"}
    )
