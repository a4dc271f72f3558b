"""Trains through an unmodified client of arbor-ai's server, in its environment, and prints what it sent.

python arbor_ai_client.py BASE_URL MODEL {dspy,arbor-ai} {GRPO,ArborGRPO} {chat,unset}
"""

import importlib.util
import json
import sys
from urllib.parse import urlsplit

import dspy
import requests
from dspy.teleprompt.grpo import GRPO

base_url, model, provider_from, optimizer_name, adapter = sys.argv[1:]
ROUNDS, EXAMPLES, ROLLOUTS = 3, 2, 4

if provider_from == "dspy":
    from dspy.clients.lm_local_arbor import ArborProvider
else:
    # The package's own __init__ would import its server, and torch.
    sys.modules["arbor"] = importlib.util.module_from_spec(importlib.util.find_spec("arbor"))
    from arbor.integrations.dspy import ArborGRPO, ArborProvider

posted = []
real_post = requests.post


def watched_post(url, **arguments):
    if url.endswith("/step"):
        posted.append(json.dumps(arguments["json"]["batch"], sort_keys=True))
    return real_post(url, **arguments)


requests.post = watched_post


class TwoSteps(dspy.Module):
    def __init__(self):
        super().__init__()
        self.find = dspy.Predict("request -> label")
        self.judge = dspy.Predict("request, draft -> label")

    def forward(self, request):
        return self.judge(request=request, draft=self.find(request=request).label)


provider = ArborProvider()


class CheckpointingJob(provider.ReinforceJob):
    def terminate(self):
        self.save_checkpoint("last", score=1.0)
        super().terminate()


provider.ReinforceJob = CheckpointingJob
if adapter == "chat":
    dspy.configure(adapter=dspy.ChatAdapter())
lm = dspy.LM(
    f"openai/arbor:{model}",
    provider=provider,
    api_base=base_url,
    api_key=urlsplit(base_url).password,
    temperature=1.0,
    max_tokens=8,
    # From DSPy 3.4, the default engine takes a key in the URL for part of the host's name.
    **({"engine": "litellm"} if provider_from == "arbor-ai" else {}),
)
program = TwoSteps()
program.set_lm(lm)
examples = [
    dspy.Example(request=f"Trip {number}").with_inputs("request") for number in range(ROUNDS * EXAMPLES + 2)
]
sampling = {"temperature": 1.0, "top_k": -1, "top_p": 1.0, "repetition_penalty": 1.0}

provider.launch(lm)
(GRPO if optimizer_name == "GRPO" else ArborGRPO)(
    metric=lambda example, prediction, trace=None: float(prediction.label == "positive"),
    exclude_demos=True,
    num_train_steps=ROUNDS,
    num_dspy_examples_per_grpo_step=EXAMPLES,
    num_rollouts_per_grpo_step=ROLLOUTS,
    num_threads=4,
    train_kwargs={"learning_rate": 1e-4, "update_interval": 1, "warmup_steps": 0, "lora": True, **sampling},
).compile(program, trainset=examples[2:], valset=examples[:2])
provider.kill(lm)
print(json.dumps({"model": lm.model, "posted": posted, "reply": str(lm("Hello")[0])}))
