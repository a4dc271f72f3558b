"""Each experiment gives one seed's result for each of the things that it compares."""

import random
import time
from collections.abc import Callable, Generator, Iterator
from statistics import fmean
from typing import Any

import arbor
from arbor.cli.demo_task import Trip, held_out_trips, training_trips
from arbor.cli.learning_demo import HELD_OUT, MAX_TOKENS, MODEL, TRAINING
from scripts.signals.curves import Bench, Curve

Results = Iterator[tuple[str, object]]

JUDGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CHOICES = {
    "day": ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Sunday"],
    "drink": ["tea", "coffee", "water", "juice", "milk", "wine"],
    "meal": ["fish", "pasta", "salad", "soup", "rice", "chicken"],
    "bag's colour": ["red", "green", "blue", "black", "white", "brown"],
}
FRUITS = ["apple", "banana", "orange", "grapes"]
OTHER_SNACKS = ["chips", "cheese", "bread", "pizza", "chocolate", "cookies", "sandwich", "popcorn"]
TRIPS = training_trips(TRAINING)
DEMO = {"validation": held_out_trips(HELD_OUT), "max_completion_length": MAX_TOKENS, "validate_every": 1}


def answer(trip: Trip, episode: arbor.Episode) -> float:
    if episode.is_validation:
        return trip.is_exact(episode.sample(trip.messages, temperature=0).text)
    return trip.reward(episode.sample(trip.messages).text)


def held_out_score(bench: Bench, model: str) -> float:
    trips = held_out_trips(HELD_OUT)
    greedy = bench.client.sample_many(
        model, [trip.messages for trip in trips], temperature=0, max_tokens=MAX_TOKENS
    )
    return fmean(trip.is_exact(each.text) for trip, (each,) in zip(trips, greedy, strict=True))


def held_to(schema: dict[str, Any]) -> dict[str, Any]:
    """A request's fields for a reply of that type."""
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}}


def typed(schema: dict[str, Any], episode: arbor.Episode) -> dict[str, Any]:
    """The same in an episode, where validation decodes greedily."""
    return held_to(schema) | {"temperature": 0 if episode.is_validation else 1}


def calls(bench: Bench) -> Results:
    """In one conversation, a rollout books four things for a traveller whose likings it is never told."""
    source = random.Random(bench.seed)
    liked = {topic: source.choice(choices) for topic, choices in CHOICES.items()}

    def rewards(trip: Trip, episode: arbor.Episode) -> Iterator[float]:
        messages = [{"role": "system", "content": trip.request}]
        for topic, choices in CHOICES.items():
            messages.append({"role": "user", "content": f"Choose my {topic}."})
            reply = episode.sample(messages, **typed({"enum": choices}, episode))
            messages.append(reply.message)
            yield (liked[topic] in reply.text) / len(CHOICES)

    def summed(trip: Trip, episode: arbor.Episode) -> float:
        return sum(rewards(trip, episode))

    def for_each_call(trip: Trip, episode: arbor.Episode) -> None:
        for reward in rewards(trip, episode):
            episode.reward(reward)

    size = DEMO | {"validation": held_out_trips(8), "validate_every": 2, "groups_per_step": 1}
    yield "discount 0", bench.train(TRIPS, for_each_call, steps=20, discount=0, **size)
    yield "sum", bench.train(TRIPS, summed, steps=40, **size)


def replies(bench: Bench) -> Results:
    """Each request gets one reply, whose thumb comes up to 48 requests later."""
    source, scores = random.Random(bench.seed), dict[int, float]()
    options = {"lora": True, "learning_rate": 2e-4, "max_completion_length": MAX_TOKENS, "seed": bench.seed}
    pending = list[tuple[int, arbor.Sample, bool]]()
    with bench.client.start_run(MODEL, baseline="running", groups_per_step=16, **options) as run:
        for request in range(0, 321, 8):
            if request % 32 == 0:
                scores[request] = held_out_score(bench, run.model)
            trips = source.sample(TRIPS, 8)
            for trip, (reply,) in zip(trips, run.sample_many([trip.messages for trip in trips]), strict=True):
                pending.append((request + source.randint(0, 48), reply, trip.is_exact(reply.text)))
            for _, reply, thumb in sorted(
                (each for each in pending if each[0] <= request), key=lambda each: each[0]
            ):
                run.step([reply], [thumb])
            pending = [each for each in pending if each[0] > request]
    yield "thumbs", Curve(scores)
    yield "their mean age", round(fmean(step["sample_age"] for step in bench.steps(run.job_id)), 1)


def teacher(bench: Bench) -> Results:
    """The teacher is what GRPO with the demo's settings has made."""

    def unscored(trip: Trip, episode: arbor.Episode) -> float | None:
        score = answer(trip, episode)
        return score if episode.is_validation else None

    yield "GRPO, 4 groups of 8", (trained := bench.train(TRIPS, answer, steps=10, **DEMO))
    yield "GRPO, 2 groups of 4", bench.train(TRIPS, answer, steps=14, group_size=4, groups_per_step=2, **DEMO)
    size = DEMO | {"group_size": 1, "groups_per_step": 8}
    yield "teacher", bench.train(TRIPS, unscored, steps=8, teacher=trained.model, **size)


def hint(bench: Bench) -> Results:
    """The reply is held to a number of four digits. Only one is rewarded, and only the hint has it."""
    code = "".join(random.Random(bench.seed).sample("123456789", 4))
    number = {"type": "integer", "minimum": 1000, "maximum": 9999}
    schema = {"properties": {"code": number}, "required": ["code"], "additionalProperties": False}

    def give_code(trip: Trip, episode: arbor.Episode) -> float:
        fields = typed({"type": "object", **schema}, episode)
        return code in episode.sample(f"{trip.request} What is the booking code?", **fields).text

    size = {"validation": held_out_trips(16), "max_completion_length": 14, "max_replaced_groups": 0}
    size |= {"steps": 40, "groups_per_step": 2, "learning_rate": 4e-4}
    yield "hint", bench.train(TRIPS, give_code, hint=f"The booking code is {code}.", validate_every=4, **size)
    yield "rewards alone", bench.train(TRIPS, give_code, validate_every=40, **size)


def _judged(
    bench: Bench, rubric: str, rows: list[Any], true_score: Callable[..., list[float]], **arguments: Any
) -> Generator[tuple[str, object], None, Curve]:
    """The true score is only charted, with the weight 0."""
    critic = arbor.Judge(rubric, JUDGE, bench.url, temperature=0, timeout=1800)
    size = {"groups_per_step": 8, "group_size": 2, "max_replaced_groups": 0}
    size |= {"max_completion_length": MAX_TOKENS}
    curve = bench.train(rows, None, reward=[critic, true_score], reward_weights=[1, 0], **size | arguments)
    for name in ("true_score", "judge"):
        yield name, [round(step[f"client/reward/{name}"], 2) for step in bench.steps(curve.job_id)]
    return curve


def judge(bench: Bench) -> Results:
    """The reply is held to one of twelve snacks, and the judge must know which are fruits."""

    def true_score(completions: list[str], **_: object) -> list[float]:
        return [any(fruit in str(completion) for fruit in FRUITS) for completion in completions]

    rows = [{"prompt": f"{trip.request} Choose my snack."} for trip in TRIPS]
    fields = held_to({"enum": FRUITS + OTHER_SNACKS})
    rubric = "A good reply is a fruit. Anything else is bad."
    curve = yield from _judged(bench, rubric, rows, true_score, steps=10, generation_kwargs=fields)
    prompts = [f"{trip.request} Choose my snack." for trip in held_out_trips(HELD_OUT)]
    for label, model in [("before", MODEL), ("after", curve.model)]:
        groups = bench.client.sample_many(model, prompts, n=4, max_tokens=MAX_TOKENS, **fields)
        yield f"held out, {label}", fmean(true_score([each.text for group in groups for each in group]))


def judge_demo(bench: Bench) -> Results:
    def true_score(completions: list[list[dict[str, str]]], trip: list[Trip], **_: object) -> list[float]:
        return [trip[0].reward(completion[0]["content"]) for completion in completions]

    rows = [{"prompt": trip.messages, "trip": trip} for trip in TRIPS]
    return _judged(bench, "A good reply is one word. A sentence is bad.", rows, true_score, steps=16)


def head(bench: Bench) -> Results:
    for fp32_head in (False, True):
        began = time.monotonic()
        curve = bench.train(
            TRIPS,
            answer,
            steps=12,
            learning_rate=1e-4,
            bf16=True,
            fp32_head=fp32_head,
            **DEMO | {"validate_every": 12},
        )
        steps, seconds = bench.steps(curve.job_id), time.monotonic() - began
        reward, gap = (
            fmean(step[name] for step in steps if name in step) for name in ("reward", "logprob_gap")
        )
        yield f"fp32_head {fp32_head}", f"mean reward {reward:.3f}, gap {gap:.4f}, {seconds:.0f} s; {curve}"


def normaliser(bench: Bench) -> Results:
    """A group that is never posted is in no normaliser, so this needs no option on the server."""
    options = {"lora": True, "learning_rate": 1e-4, "max_completion_length": MAX_TOKENS, "seed": bench.seed}
    for posts_flat_groups in (True, False):
        source, means = random.Random(bench.seed), []
        with bench.client.start_run(MODEL, groups_per_step=1000, **options) as run:
            for _ in range(16):
                trips = source.sample(TRIPS, 4)
                groups = run.sample_many([trip.messages for trip in trips], n=8)
                rewards = [
                    [trip.reward(each.text) for each in group]
                    for trip, group in zip(trips, groups, strict=True)
                ]
                for group, of_group in zip(groups, rewards, strict=True):
                    if posts_flat_groups or len(set(of_group)) > 1:
                        run.step(group, of_group)
                run.update_model()
                means.append(fmean(map(fmean, rewards)))
        yield f"skipped groups count: {posts_flat_groups}", f"mean reward {fmean(means):.3f}"
