"""The names in the database are those of the released formats, whatever the code calls things."""

from typing import get_args

import msgspec

from arbor.api.dialects import fingerprint
from arbor.chat.conversation import ParsedToolCall
from arbor.chat.parsing import Reply
from arbor.runs.grpo.feedback import Feedback
from arbor.runs.grpo.posted_rollouts import ByEpisode, ByIds, ByText, PostedRollout
from arbor.runs.kinds import KINDS, decode_record
from arbor.store.tinker_calls import TinkerCall, TinkerResult

COMMON = {"id": "run", "model": "model", "options": {}, "created_at": 0.0, "dialect": "native"}


def stored_names(union):
    return {each.__struct_config__.tag: " ".join(each.__struct_encode_fields__) for each in get_args(union)}


def test_tinkers_calls_and_results_keep_their_tags_and_fields():
    assert stored_names(TinkerCall | TinkerResult) == {
        "Learn": "data loss backward clip_low_threshold clip_high_threshold beta other_settings averaged",
        "Optimize": "learning_rate betas epsilon weight_decay max_grad_norm",
        "Keep": "name checkpoint optimizer overwrite",
        "Restore": "source optimizer",
        "Scored": "loss logprobs columns units averaged",
        "Stepped": "metrics optimizer_steps",
        "Kept": "name checkpoint",
        "Restored": "source optimizer_steps",
        "Failed": "message callers_fault",
    }


def test_each_kind_of_record_reads_and_writes_its_stored_fields():
    job = {"model": "m", "training_file": "t", "validation_file": None, "n_epochs": 2, "batch_size": 3}
    job |= {"learning_rate_multiplier": 1.5, "wandb": {"project": "p"}, "examples": 4, "tokens": 5}
    own_fields = {
        "grpo": {
            "accepted": 5,
            "trained": 2,
            "skipped": 1,
            "open_groups": 3,
            "open_items": 7,
            "symptoms": ["s"],
        },
        "instructed": {"instructed": 9, "answered": 8, "instructed_at": 1.5, "ending": "cancelled"},
        "supervised": {"job": job | {"beta": None}},
        "dpo": {"job": job | {"beta": 0.1}},
    }
    assert own_fields.keys() <= KINDS.keys()
    for kind, fields in own_fields.items():
        stored = COMMON | fields | {"kind": kind}
        assert msgspec.to_builtins(decode_record(msgspec.json.encode(stored))).items() >= stored.items()
    assert decode_record(msgspec.json.encode(COMMON)).kind == "grpo"


def test_a_groups_fingerprint_is_the_one_in_stored_retry_keys():
    text = ByText([{"role": "user", "content": "é"}], Reply("a", "b", [ParsedToolCall("add", {"x": 1})]))
    group = [PostedRollout(source, Feedback(0.5)) for source in (text, ByIds(["one:0"]), ByEpisode("e"))]
    assert fingerprint(group) == "5c518258b9a3605dc1f02de677a7c8c9"
