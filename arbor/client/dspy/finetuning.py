"""Running a supervised fine-tuning job on an Arbor server for DSPy's `BootstrapFinetune` optimizer."""

import json
import time
from typing import Any

import httpx
from dspy.clients.provider import TrainingJob
from dspy.clients.utils_finetune import TrainingStatus

from arbor.client.client import Client
from arbor.client.run import Run
from arbor.errors import ArborError

_HYPERPARAMETERS = ("n_epochs", "batch_size", "learning_rate_multiplier")
_POLL_SECONDS = 0.5


class ArborTrainingJob(TrainingJob):  # type: ignore[misc]
    """A supervised job as a future. As with every DSPy provider, its result is the new LM or the error."""

    _run: Run | None = None
    _cancelling = False

    def train(
        self, client: Client, model: str, examples: list[dict[str, Any]], settings: dict[str, Any]
    ) -> str:
        """Returns the new model's name."""
        body = {key: value for key, value in settings.items() if key not in _HYPERPARAMETERS}
        body.setdefault(
            "hyperparameters", {key: settings[key] for key in _HYPERPARAMETERS if key in settings}
        )
        content = "".join(json.dumps(each) + "\n" for each in examples).encode()
        form = httpx.Request("POST", "/", files={"file": ("train_data", content)})
        file = client._request(
            "POST", "files", form.read(), **{"Content-Type": form.headers["Content-Type"]}
        )["id"]
        try:
            job = client._request("POST", "fine_tuning/jobs", body | {"model": model, "training_file": file})
        finally:
            client._request("DELETE", f"files/{file}")
        self._run = run = client.get_run(job["id"])
        while (state := run.cancel() if self._cancelling else run.status()).ended_at is None:
            time.sleep(_POLL_SECONDS)
        if state.state != "succeeded":
            raise ArborError(
                f"the job {run.job_id} " + (f"failed: {state.error}" if state.error else "was cancelled")
            )
        return run.model

    def status(self) -> TrainingStatus:
        if not self._run:
            return TrainingStatus.failed if self.done() else TrainingStatus.not_started
        state = self._run.status()
        is_waiting = state.ended_at is None and state.state != "running"
        return TrainingStatus.pending if is_waiting else TrainingStatus(state.state)

    def cancel(self) -> bool:
        self._cancelling = True
        return not self.done()
