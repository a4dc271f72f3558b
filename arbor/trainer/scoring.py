"""The logprob and entropy of each completion token, with logits only there and only a chunk at a time."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import send
from arbor.protocol.messages import Call
from arbor.trainer.packing import Tree, input_tokens

# 64 MiB in fp32.
LOGITS_PER_CHUNK = 2**24


def score(model: LanguageModel, calls: list[Call]) -> tuple[Tensor, Tensor]:
    """Logprobs and entropies, [tokens], over the completions end to end. Entropies carry no gradient."""
    states = _predicting_states(model, calls)
    targets = send([token for call in calls for token in call.completion], model.device)
    temperatures = send([float(call.temperature) for call in calls for _ in call.completion], model.device)
    rows = max(1, LOGITS_PER_CHUNK // model.config.vocab_size)
    *chunks, last = zip(states.split(rows), targets.split(rows), temperatures.split(rows), strict=True)
    # The backward pass recomputes each chunk's logits, except the last one's, which it needs at once.
    scored = [checkpoint(_score_chunk, model, *chunk, use_reentrant=False) for chunk in chunks]
    logprobs, entropies = zip(*scored, _score_chunk(model, *last), strict=True)
    return torch.cat(logprobs), torch.cat(entropies)


def _predicting_states(model: LanguageModel, calls: list[Call]) -> Tensor:
    if model.takes_trees:
        tree = Tree(calls)
        return model.tree_states(tree.tokens, model.attention(tree.branches))[send(tree.scored, model.device)]
    return torch.cat([model.row_states(input_tokens(call))[len(call.prompt) - 1 :] for call in calls])


def _score_chunk(
    model: LanguageModel, states: Tensor, targets: Tensor, temperatures: Tensor
) -> tuple[Tensor, Tensor]:
    logprobs = (model.logits(states) / temperatures[:, None]).log_softmax(-1)
    chosen = logprobs.gather(-1, targets[:, None])[:, 0]
    # Last, since a recomputation stops once it has what the gradient needs.
    with torch.no_grad():
        return chosen, -logprobs.exp().mul_(logprobs).sum(-1)
