"""What each stage does in a step, in order. Pure arithmetic.

With 3 stages and 4 micro-batches, where F is forward, B backward, and W the part of it that can be put off:

    1f1b          F0 F1 F2 .  .  .  .  B0 B0 F3 B1 B1 .  B2 B2 .  B3 B3
                  .  F0 F1 .  .  B0 B0 F2 B1 B1 F3 B2 B2 .  B3 B3 .  .
                  .  .  F0 B0 B0 F1 B1 B1 F2 B2 B2 F3 B3 B3 .  .  .  .

    zero_bubble   F0 F1 F2 .  .  B0 B0 F3 B1 B1 B2 B2 B3 B3
                  .  F0 F1 .  B0 F2 B1 W0 F3 B2 W1 B3 W2 W3
                  .  .  F0 B0 F1 B1 F2 B2 W0 F3 B3 W1 W2 W3
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Literal, NamedTuple

from zerofit.config.parallel import PipelineConfig


class Action(NamedTuple):
    kind: Literal["forward", "backward", "weights"]
    virtual_stage: int
    micro_batch: int


class Send(NamedTuple):
    """Of what the peer needs for this action."""

    action: Action
    peer: int


class Receive(NamedTuple):
    action: Action
    peer: int


@dataclass(frozen=True)
class Schedule:
    stages: int
    per_stage: int
    splits_backward: bool
    micro_batches: int
    trains: bool = True

    @staticmethod
    def of(section: PipelineConfig, micro_batches: int, *, trains: bool = True) -> "Schedule":
        return Schedule(section.stages, section.per_stage, section.schedule == "zero_bubble", micro_batches, trains)

    def actions_of(self, stage: int) -> list[Action]:
        stages, own = self.stages, range(stage, self.stages * self.per_stage, self.stages)
        # Micro-batches go through the virtual stages in rounds of one for each stage. The last is filled up for now.
        rounds = [range(first, first + stages) for first in range(0, self.micro_batches, stages)]
        forwards = [Action("forward", virtual, micro) for each in rounds for virtual in own for micro in each]
        backwards = [Action("backward", virtual, micro) for each in rounds for virtual in own[::-1] for micro in each]
        later = stages - 1 - stage
        warm_up = later if self.per_stage == 1 else 2 * later + (self.per_stage - 1) * stages
        in_turns = itertools.chain(*itertools.zip_longest(forwards[warm_up:], backwards))
        order = [*forwards[:warm_up], *in_turns] if self.trains else forwards
        actions = [action for action in order if action and action.micro_batch < self.micro_batches]
        return _with_weights_put_off(actions, stage) if self.puts_off_weights(stage) else actions

    def puts_off_weights(self, stage: int) -> bool:
        """The first stage sends no gradient, so nothing waits for its backward."""
        return self.splits_backward and self.trains and stage > 0

    def needs(self, action: Action) -> Action | None:
        """The action of another stage whose result this one takes."""
        source = action.virtual_stage + {"forward": -1, "backward": 1, "weights": 0}[action.kind]
        is_other = source != action.virtual_stage and 0 <= source < self.stages * self.per_stage
        return action._replace(virtual_stage=source) if is_other else None

    def most_in_flight(self, stage: int) -> int:
        """Passes through its virtual stages that have had their forward, and not their backward."""
        changes = ({"forward": 1, "backward": -1}.get(action.kind, 0) for action in self.actions_of(stage))
        return max(itertools.accumulate(changes))

    @functools.cached_property
    def times(self) -> dict[Action, range]:
        """When each action would run, if a virtual stage's forward took 1, its backward 2, and sending nothing."""
        waiting = [self.actions_of(stage)[::-1] for stage in range(self.stages)]
        times: dict[Action, range] = {}
        free_at = [0] * self.stages
        while any(waiting):
            for stage, actions in enumerate(waiting):
                while actions and ((needed := self.needs(actions[-1])) is None or needed in times):
                    action, start = actions.pop(), max(free_at[stage], times[needed].stop if needed else 0)
                    is_whole_backward = action.kind == "backward" and not self.puts_off_weights(stage)
                    times[action] = range(start, start + 1 + is_whole_backward)
                    free_at[stage] = times[action].stop
        return times

    @property
    def idle_share(self) -> float:
        """Of a step, for equal stages."""
        busy, end = sum(map(len, self.times.values())), max(each.stop for each in self.times.values())
        return 1 - busy / (self.stages * end)

    def program_of(self, stage: int) -> list[Action | Send | Receive]:
        """Its actions with its transfers. All stages make those in the order of the times at which they would be
        sent. So none waits for another in a circle, even if each send blocks until it is received, as NCCL's may."""
        timed: list[tuple[tuple[int, int], Action | Send | Receive]] = []
        for action, time in self.times.items():
            receiver = action.virtual_stage % self.stages
            if receiver == stage:
                timed.append(((time.start, self.stages), action))
            if needed := self.needs(action):
                sender = needed.virtual_stage % self.stages
                if stage in (sender, receiver):
                    transfer = Send(action, receiver) if stage == sender else Receive(action, sender)
                    timed.append(((self.times[needed].stop, sender), transfer))
        return [step for _, step in sorted(timed, key=lambda each: each[0])]


def _with_weights_put_off(actions: list[Action], stage: int) -> list[Action]:
    """By as many micro-batches as make each stage hold no more than the first does."""
    order, due = [], []
    for action in actions:
        order.append(action)
        if action.kind == "backward":
            due.append(action._replace(kind="weights"))
            if len(due) > stage:
                order.append(due.pop(0))
    return order + due
