"""A rank's pass over a batch. It pauses between micro-batches, so that policies can share the trainer."""

import gc
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import nullcontext
from functools import partial
from itertools import accumulate, chain
from typing import TypeVar

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from arbor.algorithms.losses import compute_loss
from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import empty_cache
from arbor.protocol.messages import Create, Forward, ForwardBackward, Result, Scorer, TrainingSequence, Turn
from arbor.protocol.pass_costs import LEAST_PART_TOKENS, logits_per_chunk, longest_pass, recomputed_share
from arbor.trainer.checkpointing import recompute_layers
from arbor.trainer.float16 import scaled_backward
from arbor.trainer.loss_inputs import tokens_of
from arbor.trainer.memory import is_out_of_memory, with_less_memory
from arbor.trainer.packing import Packer, Packing, Span
from arbor.trainer.pieces import FILLER, ROUTING, Piece, Prefix, leaves_of
from arbor.trainer.policies import TrainedPolicy
from arbor.trainer.rehearsal import rehearse
from arbor.trainer.routing import named_sums, routing_gradient, routing_of
from arbor.trainer.scoring import DUMMY_TARGET, NO_TARGETS, Scoring, Targets
from arbor.trainer.sharding import from_all_ranks
from arbor.trainer.tree import NO_SLOTS, input_tokens

T = TypeVar("T")
Steps = Generator[None, None, Result]

_FILLER_TURN = Turn.of(FILLER, [0])


class Pass:
    def __init__(
        self,
        policy: TrainedPolicy,
        operation: Forward | ForwardBackward,
        batch: list[TrainingSequence],
        rank: int,
        ranks: int,
    ) -> None:
        self._policy, self._operation, self._batch, self._rank = policy, operation, batch, rank
        self._backward = isinstance(operation, ForwardBackward)
        self._scorer: Scorer = operation.scorer if isinstance(operation, Forward) else "policy"
        model = self._model()
        self._expert_costs = operation.expert_costs if isinstance(operation, ForwardBackward) else None
        self._sums_routing = (
            operation.sums_routing if isinstance(operation, Forward) else bool(self._expert_costs)
        )
        self._packer = Packer(batch, model.takes_trees, model.recurrent, with_last=self._sums_routing)
        self._ranks = ranks
        self._scoring = Scoring(policy.grammars)
        self._first_numbers = [0, *accumulate(sequence.length for sequence in batch)]
        self._targets: dict[int, Targets] = {}
        self._prefixes: dict[Span, Prefix] = {}
        self._computed_tokens = 0

    def steps(self) -> Steps:
        """Compute the batch, yielding between micro-batches, and retry more leanly if memory runs out.

        A rank's share of the batch stays the same, so the other ranks need not know of a retry. The ranks of
        a sharded model cannot retry, since the others would be left waiting in a collective.
        """
        policy = self._policy
        slower: list[str] = []
        warnings: list[str] = []
        while True:
            try:
                slower += self._rehearse_once()
                with policy.optimizer.accumulating() if self._backward else nullcontext():
                    result = yield from self._attempt(self._pack(policy.settings))
                return replace(result, warnings=slower + warnings)
            except (RuntimeError, MemoryError) as error:
                self._prefixes.clear()
                if policy.base.sharded or not is_out_of_memory(error):
                    raise
                policy.settings, warning = with_less_memory(policy.settings, self._pack, error)
                warnings = [warning]
            # Memory is freed after the `except` block, within which the traceback still holds the tensors.
            gc.collect()
            empty_cache(policy.base.device)

    def free_activations(self) -> None:
        """Free shared prefixes' activations so that another run can train. They are recomputed later."""
        for prefix in self._prefixes.values():
            prefix.outputs = None

    def _rehearse_once(self) -> list[str]:
        """Test the optimised kernels at the first batch, since until then a worker may fill the GPU."""
        model, policy = self._model(), self._policy
        if self._scorer in policy.rehearsed or not model.has_fast_paths:
            return []
        with policy.base.autocast():
            rehearse(model, self._scorer == "policy", self._logits_per_chunk())
        policy.rehearsed.add(self._scorer)
        return model.fast_paths.warnings("training")

    def _logits_per_chunk(self) -> int:
        return logits_per_chunk(self._policy.base.device.type, self._policy.settings.micro_batch_tokens)

    def _pack(self, settings: Create) -> Packing:
        packing = self._packer.pack(settings.micro_batch_tokens, self._rank, self._ranks)
        if settings.holds_prefixes:
            packing = self._packer.with_or_without_prefixes(packing, settings.overhead_tokens)
        else:
            packing = self._packer.without_prefixes(packing)
        return packing.cut(_longest_pass(settings), max(settings.micro_batch_tokens, LEAST_PART_TOKENS))

    def _attempt(self, packing: Packing) -> Steps:
        logprobs: dict[int, Tensor] = {}
        self._routings = list[Tensor]()
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self._policy.base.device))
        if self._policy.base.sharded:
            packing = _padded_to_match_ranks(packing)
        self._packing = packing
        shared = sorted((span for span in packing.pieces if span.is_prefix), key=lambda span: span.order)
        for number, indices in enumerate(packing.micro_batches):
            if number:
                yield
            for span in (span for span in shared if span.first == number):
                self._hold_prefix(span)
            scored, sums = self._micro_batch(number)
            logprobs.update(zip(indices, scored.split([self._batch[i].length for i in indices]), strict=True))
            for name, amount in sums.items():
                totals[name] += amount
            for span in (span for span in reversed(shared) if span.last == number):
                self._release_prefix(span)
        # Reading a result waits for the device, so results are read only once all micro-batches are queued.
        result = Result({index: part.cpu().numpy() for index, part in logprobs.items()})
        result.sums = {name: float(total) for name, total in totals.items()}
        if self._routings and not self._backward:
            result.sums |= named_sums(torch.stack(self._routings).sum(0))
        result.sums["computed_tokens"] = self._computed_tokens
        result.sums["distinct_tokens"] = len(self._packer.tree.tokens) if self._rank == 0 else 0
        return result

    def _piece(self, span: Span) -> Piece:
        tree, pieces = self._packer.tree, self._packing.pieces
        slots, forks = pieces.get(span, NO_SLOTS), None
        if span.is_prefix:
            later = (
                tree.parents[each] for other, each in pieces.items() if other != span and span.covers(other)
            )
            forks = np.intersect1d(slots, np.concatenate([NO_SLOTS, *later])).tolist()
        prefixes = [
            each for other, each in self._prefixes.items() if other.covers(span) and len(each.piece.slots)
        ]
        users = list(chain(*self._packing.micro_batches[span.first : span.last + 1]))
        repeats = self._packer.repeats(users)[slots] if self._sums_routing and len(slots) else None
        targets = self._targets_of(users)
        targets = targets[np.isin(targets["place"], slots)]
        targets["place"] = slots.searchsorted(targets["place"])
        score = partial(self._scoring.score, logits=self._logits_per_chunk(), keeps_logits=not span.is_prefix)
        self._computed_tokens += len(slots)
        return Piece(tree, slots, targets if len(targets) else DUMMY_TARGET, score, prefixes, forks, repeats)

    def _targets_of(self, indices: list[int]) -> Targets:
        """The scored tokens of these sequences, with their places in the prefix tree."""
        for index in indices:
            if index not in self._targets:
                turns, places = self._batch[index].turns, np.concatenate(self._packer.predicting[index])
                self._targets[index] = self._scoring.targets(turns, places, self._first_numbers[index])
        return np.concatenate([NO_TARGETS, *map(self._targets.__getitem__, indices)])

    def _hold_prefix(self, span: Span) -> None:
        piece, most = self._piece(span), self._policy.settings.tokens_on_device
        held = sum(len(each.piece.slots) for each in self._prefixes.values()) + len(piece.slots)
        # The latest parts go to the host's memory, since the fewest passes read those.
        device = self._policy.base.device if most is None or held <= most else torch.device("cpu")
        outputs = self._run(span, piece.forward, with_gradients=not span.is_part)
        self._prefixes[span] = prefix = Prefix(piece, outputs, self._backward, device)
        if (routing := prefix.leaves.get(ROUTING)) is not None:
            self._routings.append(routing.detach())
            if self._expert_costs:
                routing.grad = routing_gradient(routing, self._expert_costs)

    def _release_prefix(self, span: Span) -> None:
        prefix = self._prefixes.pop(span)
        if gradients := prefix.gradients():
            outputs = prefix.outputs or self._run(span, prefix.piece.forward)
            names = [name for name in gradients if outputs[name].requires_grad]
            on_device = [gradients[name].to(self._policy.base.device) for name in names]
            self._go_backward([outputs[name] for name in names], on_device, prefix.piece.prefixes)
            prefix.outputs = None

    def _micro_batch(self, number: int) -> tuple[Tensor, dict[str, Tensor | int]]:
        span, indices = Span(number, number), self._packing.micro_batches[number]
        sequences = [self._batch[index] for index in indices]
        if self._model().takes_trees:
            piece = self._piece(span)
            outputs = self._run(span, piece.forward)
            logprobs, entropies = piece.scores(outputs, self._targets_of(indices)["number"])
            routings, prefixes = [outputs[ROUTING]] if ROUTING in outputs else [], piece.prefixes
        else:
            (scores, routings), prefixes = self._run(span, partial(self._rows, sequences)), []
            logprobs, entropies = (each[: sum(sequence.length for sequence in sequences)] for each in scores)
        self._routings += [each.detach() for each in routings]
        if self._backward and not sequences:
            logprobs.sum().backward()
        if not (self._operation.loss and sequences):
            return logprobs.detach(), {}
        loss, sums = compute_loss(tokens_of(sequences, logprobs), self._operation.loss)
        if self._backward:
            of_routings = [routing_gradient(each, self._expert_costs or []) for each in routings]
            self._go_backward(
                [logprobs, *routings], [*torch.autograd.grad(loss, logprobs), *of_routings], prefixes
            )
        sums |= {"loss": loss.detach(), "entropy": entropies.sum()}
        return logprobs.detach(), {**sums, "tokens": len(logprobs)}

    def _rows(
        self, sequences: list[TrainingSequence], model: LanguageModel
    ) -> tuple[tuple[Tensor, Tensor], list[Tensor]]:
        """Logprobs, entropies and any sums of expert routing, from a model that takes no prefix trees."""
        turns = [turn for sequence in sequences for turn in sequence.turns]
        self._computed_tokens += sum(len(turn.tokens) - 1 for turn in turns)
        # FSDP ranks must make equally many forward passes, so dummy turns are added.
        if self._policy.base.sharded:
            turns += [_FILLER_TURN] * (max(from_all_ranks(len(turns))) - len(turns))
        routings: list[Tensor] = []
        states = torch.cat([self._row_states(model, turn, routings) for turn in turns])
        targets = self._scoring.targets(turns, np.arange(len(states)))
        return self._scoring.score(model, states, targets, self._logits_per_chunk()), routings

    def _row_states(self, model: LanguageModel, turn: Turn, routings: list[Tensor]) -> Tensor:
        """The hidden states that predict a turn's completion. Appends its routing sums, if wanted."""
        sums_routing = self._sums_routing and turn is not _FILLER_TURN
        logits: list[Tensor] | None = [] if sums_routing else None
        states = model.row_states(input_tokens(turn, with_last=sums_routing), router_logits=logits)
        if logits is not None:
            routings.append(routing_of(logits, torch.ones(len(states), device=model.device), model.config))
        return states[turn.prompt_length - 1 : len(turn.tokens) - 1]

    def _model(self) -> LanguageModel:
        """The model, set up anew for this pass, since another policy may have used it in the meantime."""
        model = self._policy.model_of(self._scorer)
        model.fp32_head = self._policy.settings.fp32_head
        return model

    def _run(self, span: Span, compute: Callable[[LanguageModel], T], with_gradients: bool = True) -> T:
        model = self._model()
        with_gradients &= self._backward
        recompute_layers(model, self._recomputed_share(span) if with_gradients else 0)
        with torch.set_grad_enabled(with_gradients), self._policy.base.autocast():
            return model.run(lambda: compute(model))

    def _recomputed_share(self, span: Span) -> float:
        """The share of layers to checkpoint, so that the micro-batches in `span` fit in memory."""
        settings, base = self._policy.settings, self._policy.base
        load = self._packing.load(span)
        # A layer that is not checkpointed keeps its own copy of all earlier parts' keys and values.
        if load > _longest_pass(settings):
            return 1
        # Shared prefixes are checkpointed if each one's graph would hold autocast's copy of all the weights.
        copies_weights = not (settings.lora or base.sharded or base.dtype == torch.float32)
        if settings.gradient_checkpointing or (copies_weights and span.is_prefix):
            return 1
        held, model = settings.held_tokens or settings.micro_batch_tokens, self._model()
        if not model.has_fast_paths or model.fast_paths.faults:
            held = int(held * settings.memory_of_fast_paths)
        return recomputed_share(load, held, settings.saved_by_checkpointing)

    def _go_backward(self, outputs: list[Tensor], gradients: list[Tensor], prefixes: list[Prefix]) -> None:
        if self._policy.base.dtype == torch.float16:
            scaled_backward(outputs, gradients, [*self._policy.parameters.values(), *leaves_of(prefixes)])
        else:
            torch.autograd.backward(outputs, gradients)


def _longest_pass(settings: Create) -> int:
    return settings.longest_pass or longest_pass(settings.micro_batch_tokens)


def _padded_to_match_ranks(own: Packing) -> Packing:
    """Add empty passes until all ranks have the same ones, since each sharded pass is a collective."""
    counts, spans = zip(*from_all_ranks((len(own.micro_batches), list(own.pieces))), strict=True)
    missing = max(counts) - len(own.micro_batches)
    pieces = {span: NO_SLOTS for each in spans for span in each} | own.pieces
    return Packing(own.micro_batches + [[]] * missing, pieces, own.loads + [0] * missing)
