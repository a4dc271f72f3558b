"""The provider that DSPy's optimizers train through."""

import itertools
import logging
from typing import Any

import dspy
from dspy.clients.provider import Provider, ReinforceJob

from arbor.client.client import Client
from arbor.client.dspy.finetuning import ArborTrainingJob
from arbor.client.run import Run
from arbor.errors import InvalidInput
from arbor.protocol.dspy_repeats import RepeatFilter
from arbor.protocol.run_state import RunState

log = logging.getLogger(__name__)

# DSPy cannot send these sampling settings to an OpenAI endpoint, so they become the run's options.
_SERVER_SIDE_SAMPLING = ("top_k", "repetition_penalty")
_STEP_SIZE_OPTIONS = {
    "groups_per_step",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "generation_batch_size",
}
# `groups_per_step` is out of reach, so a training step takes all the groups posted before `update_model`.
_WHOLE_ROUNDS = {"groups_per_step": 2**30}
_IDS_PER_ROUND = 2047
_PREFIX = "openai/arbor:"


def _client(settings: dict[str, Any]) -> Client:
    url, key = settings.get("api_base") or settings.get("base_url"), settings.get("api_key")
    return Client(url, key) if url else Client(api_key=key)


def _client_for_lm(lm: dspy.LM) -> Client:
    """A client for the LM's server. The LM's provider is told the address too, for a later `finetune`."""
    if isinstance(lm.provider, ArborProvider):
        lm.provider._settings[lm.finetuning_model or lm.model] = lm.kwargs
    return _client(lm.kwargs)


def point_at(lm: dspy.LM, model: str) -> None:
    lm.model = _PREFIX + model


class ArborReinforceJob(ReinforceJob):  # type: ignore[misc]
    run: Run

    def initialize(self) -> None:
        options = {key: value for key, value in self.train_kwargs.items() if value is not None}
        options |= {key: self.lm.kwargs.pop(key) for key in _SERVER_SIDE_SAMPLING if key in self.lm.kwargs}
        if not options.keys() & _STEP_SIZE_OPTIONS:
            options |= _WHOLE_ROUNDS
        self.run = _client(self.lm.kwargs).start_run(self.lm.model, **options)
        point_at(self.lm, self.run.model)
        self._next_id = 0
        self._repeats = RepeatFilter[int, object]()
        self._warnings = set(self.run.status().warnings)

    def get_status(self) -> dict[str, Any]:
        """Offer DSPy's GRPO many batch ids. It sends one group per id, and repeats groups to fill them."""
        return {"pending_batch_ids": list(range(self._next_id, self._next_id + _IDS_PER_ROUND))}

    def step(self, train_data: list[dict[str, Any]], train_data_format: object = None) -> None:
        self._next_id += _IDS_PER_ROUND
        for group in (entry["group"] for entry in train_data):
            # Skip DSPy's repeats, which are the same list object. `_repeats` keeps it alive, so `id` is safe.
            if id(group) not in self._repeats:
                body = {"job_id": self.run.job_id, "batch": self._repeats.remember(id(group), group)}
                self.run._client._request("POST", "fine_tuning/grpo/step", body)
        self._repeats.end_round()
        state = self.run.update_model()
        for warning in itertools.filterfalse(self._warnings.__contains__, state.warnings):
            self._warnings.add(warning)
            log.warning("Arbor: %s", warning)

    def save_checkpoint(
        self, checkpoint_name: str, score: float | None = None, metadata: dict[str, Any] | None = None
    ) -> str:
        folder = self.run.checkpoint(checkpoint_name, {"score": score, **(metadata or {})})
        self.checkpoints[checkpoint_name] = {"model_path": folder, "checkpoint_dir": folder, "score": score}
        self.last_checkpoint = checkpoint_name
        return folder

    def terminate(self) -> None:
        self.run.terminate()

    def cancel(self) -> None:
        self.run.cancel()

    def status(self) -> RunState:
        return self.run.status()


class ArborProvider(Provider):  # type: ignore[misc]
    """Trains on Arbor. Use as `dspy.LM(f"openai/arbor:{model}", provider=ArborProvider(), api_base=...)`."""

    def __init__(self) -> None:
        super().__init__()
        self.reinforceable = self.finetunable = True
        self.ReinforceJob, self.TrainingJob = ArborReinforceJob, ArborTrainingJob
        # Each model's LM settings. `finetune` gets only a name, but DSPy passes the LM to `kill` just before.
        self._settings: dict[str, dict[str, Any]] = {}

    def finetune(
        self,
        job: ArborTrainingJob,
        model: str,
        train_data: list[dict[str, Any]],
        train_data_format: object = None,
        train_kwargs: dict[str, Any] | None = None,
    ) -> str:
        if model not in self._settings:
            raise InvalidInput(
                "call lm.launch() before lm.finetune(), which does not say where the server is"
            )
        return _PREFIX + job.train(_client(self._settings[model]), model, train_data, train_kwargs or {})

    @staticmethod
    def launch(lm: dspy.LM, launch_kwargs: dict[str, Any] | None = None) -> None:
        with _client_for_lm(lm) as client:
            client._request(
                "POST", "chat/launch", {"model": lm.model, "launch_kwargs": launch_kwargs or lm.launch_kwargs}
            )

    @staticmethod
    def kill(lm: dspy.LM, launch_kwargs: dict[str, Any] | None = None) -> None:
        with _client_for_lm(lm) as client:
            client._request("POST", "chat/kill", {"job_id": lm.model})
