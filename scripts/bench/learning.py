"""`arbor.train` on the demo's task, in a process of its own. It prints the steps that reach the score."""

import json
import sys
from collections import defaultdict
from statistics import fmean

import arbor
from arbor.cli.demo_task import Trip, held_out_trips, training_trips
from arbor.cli.learning_demo import HELD_OUT, MAX_TOKENS, SCORE_TO_REACH

STEPS_PER_EVALUATION = 2


def main(model: str, options: dict) -> None:
    scores = defaultdict[Trip, list[float]](list)

    def rollout(trip: Trip, episode: arbor.Episode) -> float:
        if not episode.is_validation:
            return trip.reward(episode.sample(trip.messages).text)
        scores[trip].append(score := trip.is_exact(episode.sample(trip.messages, temperature=0).text))
        count = len(scores[trip])
        latest = [each[count - 1] for each in list(scores.values()) if len(each) >= count]
        if len(latest) == HELD_OUT and fmean(latest) >= SCORE_TO_REACH:
            print(f"Reached after {(count - 1) * STEPS_PER_EVALUATION}", flush=True)
        return score

    arbor.train(
        model,
        training_trips(4 * options["steps"]),
        rollout,
        validation=held_out_trips(HELD_OUT),
        validate_every=STEPS_PER_EVALUATION,
        max_completion_length=MAX_TOKENS,
        **options,
    )


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
