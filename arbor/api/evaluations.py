"""Storing and listing a run's evaluations, and the answers that are kept with them."""

import asyncio
from typing import Annotated, Self

from fastapi import APIRouter, Path, Response
from pydantic import Field, model_validator

from arbor.api.groups import TranscriptForm
from arbor.api.items import RolloutSource
from arbor.api.parsing import LargeBodyRoute
from arbor.api.runs import quick_json
from arbor.api.services import Server, User
from arbor.config.run import NonNegativeInt, Reward
from arbor.config.section import Section
from arbor.errors import InvalidInput, NotFound
from arbor.protocol.feedback import Feedback
from arbor.runs.grpo.lookup import live_grpo_run
from arbor.runs.grpo.posted_rollouts import PostedRollout
from arbor.runs.grpo.transcripts import described_turns
from arbor.store.evaluation_table import MAX_ANSWERS

router = APIRouter(prefix="/runs/{job_id}/evaluations", route_class=LargeBodyRoute)

MetricName = Annotated[str, Field(min_length=1, max_length=100)]
Version = Annotated[int, Path(ge=0, lt=2**63)]


class Answer(RolloutSource):
    task: Annotated[str, Field(min_length=1, max_length=200)]
    reward: Reward


class PostedTaskScores(Section):
    scores: list[list[Reward | None]]
    rewards: dict[MetricName, list[Reward | None]]


class NewEvaluation(Section):
    policy_version: NonNegativeInt
    series: MetricName | None = None
    metrics: dict[MetricName, float] = Field(default_factory=dict)
    task_scores: PostedTaskScores | None = None
    answers: Annotated[list[Answer], Field(max_length=MAX_ANSWERS)] = Field(default_factory=list)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.metrics or self.answers):
            raise ValueError("an evaluation needs metrics or answers")
        if len({answer.task for answer in self.answers}) < len(self.answers):
            raise ValueError("answers: two have the same task")
        return self


@router.post("")
async def add_evaluation(job_id: str, body: NewEvaluation, server: Server, user: User) -> Response:
    """Add to a policy version's evaluation, or replace it if its `series` (way of measuring) differs."""
    posted = body.task_scores
    scores = (await asyncio.to_thread(posted.model_dump_json)).encode() if posted else None
    run, version = server.runs.record(job_id, user), body.policy_version
    if version > run.policy_version:
        raise InvalidInput(f"policy_version: run {run.id} has only reached {run.policy_version}")
    if not body.answers:
        return quick_json(server.runs.journal(run).add_evaluation(version, body.metrics, body.series, scores))
    answers = {
        answer.task: PostedRollout(answer.source(), Feedback(answer.reward)) for answer in body.answers
    }
    live = live_grpo_run(server.runs, run)
    return quick_json(await live.add_evaluation(version, body.metrics, body.series, scores, answers))


@router.get("")
async def list_evaluations(job_id: str, server: Server, user: User) -> Response:
    return quick_json({"data": server.database.evaluations.of_run(server.runs.record(job_id, user).id)})


@router.get("/{version}/task_scores")
async def get_task_scores(job_id: str, version: Version, server: Server, user: User) -> Response:
    stored = server.database.evaluations.task_scores(server.runs.record(job_id, user).id, version)
    return Response(stored or b"null", media_type="application/json")


@router.get("/{version}/answers")
async def list_answers(job_id: str, version: Version, server: Server, user: User) -> Response:
    answers = await server.database.evaluations.answers(server.runs.record(job_id, user).id, version)
    return quick_json({"data": [{"task": task, "reward": each.reward} for task, each in answers.items()]})


@router.get("/{version}/answer")
async def get_answer(
    job_id: str, version: Version, task: str, server: Server, user: User, form: TranscriptForm
) -> Response:
    run = server.runs.record(job_id, user)
    if not (answer := (await server.database.evaluations.answers(run.id, version)).get(task)):
        raise NotFound(f"run {run.id} keeps no answer to this task from version {version}")
    chat = await server.catalog.chat_of(run)
    calls = await asyncio.to_thread(described_turns, answer.samples, chat, form)
    return quick_json({"task": task, "reward": answer.reward, "calls": calls})
