"""Finds the plan for a normal dispatch, and the sizes that all ranks give it."""

import torch
from torch import Tensor

import mori
from deep_ep import _agreement, _streams
from deep_ep._agreement import DispatchSizes
from deep_ep._normal import Normal
from deep_ep._plans import Plans
from deep_ep._widths import PlaceholderTopK, Widths


class NormalPlans:
    def __init__(self) -> None:
        self._plans: Plans[Normal] = Plans()
        self._placeholder = PlaceholderTopK()

    def find(
        self,
        comm: mori.Communicator,
        own: Widths,
        ids: Tensor,
        in_rank: Tensor,
        per_expert: Tensor,
        worst: int,
    ) -> tuple[Normal, DispatchSizes]:
        """Gives the plan and the sizes of a dispatch.

        `worst` is `num_worst_tokens`. If it is set, the other ranks are asked only until one of
        them has had tokens.
        """
        experts = per_expert.shape[0]
        last = self._plans.last_used(lambda p: p.num_experts == experts and p.widths is not None)
        if worst and last is not None and last.widths is not None:
            if len(ids) == 0:
                top_k = self._placeholder.believed(own.top_k)
                own = own._replace(top_k=top_k).completed(last.widths)
            # A narrower top-k makes no plan, since an idle rank cannot tell it from a placeholder.
            plan = self._plans.oldest(
                lambda p: p.num_experts == experts and p.top_k >= own.top_k and p.widths is not None
            ) or self._exact(comm, experts, own.top_k)
            plan.widths = widths = own
        elif worst and _streams.capturing(ids.device):
            plan, widths = self._exact(comm, experts, own.top_k), own
        else:
            sizes = _agreement.gather_sizes(comm, own, ids, in_rank, per_expert)
            widths, busy = sizes.widths, sizes.most_tokens > 0
            self._placeholder.learn(own.top_k, widths.top_k if busy else None)
            plan = self._exact(comm, experts, widths.top_k if busy else widths.top_k or 1)
            if busy:
                plan.widths = widths
        self._plans.use(plan)
        return plan, DispatchSizes(widths, worst, [worst] * comm.size, []) if worst else sizes

    def close(self) -> None:
        self._plans.close()

    def _exact(self, comm: mori.Communicator, experts: int, top_k: int) -> Normal:
        plan = self._plans.oldest(lambda plan: (plan.num_experts, plan.top_k) == (experts, top_k))
        if plan is not None:
            return plan
        _streams.refuse_capture(torch.device(comm.torch_device), "it allocates, so make it before")
        self._plans.make_room(comm, lambda _: False)
        return Normal(comm, experts, top_k)
