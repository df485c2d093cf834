"""Finds the plan for a low-latency dispatch. A plan serves all shapes that are no larger."""

import torch

import mori
from deep_ep import _agreement, _streams
from deep_ep._low_latency import SCALE_GROUP, LowLatency, Shape
from deep_ep._plans import Plans
from deep_ep._widths import PlaceholderTopK


class LowLatencyPlans:
    def __init__(self) -> None:
        self._plans: Plans[LowLatency] = Plans()
        self._placeholder = PlaceholderTopK()
        # The plan of the last call, if the next one of that shape can take it with no search.
        self._recent: LowLatency | None = None

    def find(self, comm: mori.Communicator, asked: Shape, idle: bool) -> tuple[LowLatency, Shape]:
        """Gives the plan, and the call's shape. An idle rank may have asked for zeros."""
        if self._recent is not None and self._recent.last == asked:
            return self._recent, asked
        self._recent = None
        shape = self._guess(asked) if idle else asked
        plan = self._plans.oldest(lambda plan: plan.capacity.holds(shape) and plan.settled())
        if plan is None:
            shape, busy = _agree(comm, shape, idle)
            self._placeholder.learn(asked.top_k, shape.top_k if busy else None)
            plan = self._plans.oldest(
                lambda plan: (
                    plan.capacity.holds(shape)
                    and (plan.capacity == shape or plan.carried_tokens or not busy)
                )
            ) or self._make(comm, shape, busy)
            plan.carried_tokens = plan.carried_tokens or busy
        plan.last = shape
        self._plans.use(plan)
        self._recent = plan if plan.carried_tokens else None
        return plan, shape

    def close(self) -> None:
        self._recent = None
        self._plans.close()

    def _guess(self, asked: Shape) -> Shape:
        """Fills in what an idle rank's arrays leave out, from the shape of the last call."""
        plan = self._plans.last_used(lambda plan: plan.capacity.experts == asked.experts)
        if plan is None:
            return asked
        top_k = self._placeholder.believed(asked.top_k) or plan.last.top_k
        return asked._replace(hidden=asked.hidden or plan.last.hidden, top_k=top_k)

    def _make(self, comm: mori.Communicator, shape: Shape, busy: bool) -> LowLatency:
        # This refuses a bad shape before any old plan is dropped.
        shape.options(comm.size).slot_bytes(comm.size)

        def replaced(plan: LowLatency) -> bool:
            guessed = not plan.carried_tokens and plan.capacity.experts == shape.experts
            return shape.holds(plan.capacity) or (guessed and busy)

        in_graphs = self._plans.make_room(comm, replaced)
        # Doubling keeps the plans that graphs hold on to within twice the largest.
        outgrown = [
            plan.capacity.tokens
            for plan in in_graphs
            if shape.holds(plan.capacity) and plan.capacity.tokens < shape.tokens
        ]
        tokens = max(shape.tokens, 2 * max(outgrown, default=0))
        return LowLatency(comm, shape._replace(tokens=tokens))


def _agree(comm: mori.Communicator, own: Shape, idle: bool) -> tuple[Shape, bool]:
    """Collective, and waits for the GPU. Gives the ranks' shape, and whether any has tokens."""
    _streams.refuse_capture(
        torch.device(comm.torch_device), "a larger shape allocates, so make its call once before"
    )
    shared = [
        _agreement.SharedValue("num_max_dispatch_tokens_per_rank", own.tokens),
        _agreement.SharedValue("the hidden size of x", own.hidden, defers=idle),
        _agreement.SharedValue("the width of topk_idx", own.top_k, defers=idle),
        _agreement.SharedValue("num_experts", own.experts),
    ]
    (tokens, hidden, top_k, experts), busy = _agreement.agree(comm, not idle, shared)
    return Shape(tokens, hidden or SCALE_GROUP, top_k or 1, experts), busy
