"""Place the automatic cuts of an uncompiled model, from the hazards of its warm-up runs.

A hazard that comes twice makes a cut of the smallest call that holds it. If no graph can follow
that cut, the next run has a hazard where the cut is called, and so the cut moves outwards.
"""

import weakref
from collections.abc import Hashable

import torch

from graphsplit.breakable.call_sites import Site
from graphsplit.breakable.results import SiteFacts
from graphsplit.breakable.split_points import AutomaticCut
from graphsplit.breakable.state_names import StateName, hidden_attributes
from graphsplit.breakable.survey import Survey
from graphsplit.guards.flatten import Hidden

# A model that makes new hooks for each call would never stop needing new cuts.
_MAX_ROUNDS = 32


class LearnedCuts:
    """What the runs of one model have shown about where to cut it."""

    def __init__(self) -> None:
        self.cuts: dict[Hashable, AutomaticCut] = {}
        self.uncut: set[Site] = set()
        """Where a cut has not been enough. Calls without its hazard do better with no cut there."""
        self.owned: set[StateName] = set()
        """The state that only bodies touch. It is not in the key, and reading it is a hazard."""
        self.hidden: Hidden | None = None
        """The attributes among `owned`. It is None until there is a cut, or owned state."""
        self.outside_written = weakref.WeakSet[torch.UntypedStorage]()
        """The storages, other than those of inputs, that outlast a call and are written to."""
        self.suspects: set[StateName] = set()
        """The state that the last warm-up run changed. The next one finds who reads it."""
        self._keyed: set[StateName] = set()
        """The state that the model's own code reads, so that no cut can take it over."""
        self._passed: set[StateName] = set()
        """The state that is `owned` only because split points get its object."""
        self._read: set[StateName] = set()
        """The state that captured code has read, though split points get its object."""
        self._facts: dict[Site, SiteFacts] = {}
        self._proposed: set[Hashable] = set()
        self._rounds = 0

    @property
    def watched(self) -> set[StateName]:
        return self.owned | self.suspects

    def facts_of(self, site: Site) -> SiteFacts:
        if site not in self._facts:
            self._facts[site] = SiteFacts(site[0])
        return self._facts[site]

    def learn(self, survey: Survey, *, is_last_chance: bool) -> bool:
        """Take in a warm-up run. Return whether the model's recordings no longer hold.

        A hazard may be a one-off, such as a first call's setup, unless this `is_last_chance`.
        """
        changed = {name for name in survey.changed_state() if name not in self._keyed}
        recurring, self.suspects = changed & self.suspects, changed - self.owned
        if read := self._passed & survey.reads.keys():
            self.owned, self._passed = self.owned - read, self._passed - read
            self._read |= read
            return self._note_change()
        changing = sorted(self.owned | recurring, key=lambda state: state.name)
        sightings = [
            *survey.sightings,
            *(x for name in changing for x in survey.reads.get(name, ())),
        ]
        earlier, self._proposed = self._proposed, {x.key for each in sightings for x in each.cuts}
        if self._rounds >= _MAX_ROUNDS:
            return False
        if needed := {name for name in self.owned if survey.is_needed_by_the_model(name)}:
            self.owned -= needed
            self._keyed |= needed
            return self._note_change()
        if survey.failed_cuts:
            self.uncut |= survey.failed_cuts
            return self._note_change()
        if survey.is_stuck or not all(sighting.cuts for sighting in sightings):
            return False

        cuts = {
            cut.key: cut
            for sighting in reversed(sightings)
            for cut in sighting.cuts
            if cut.key not in self.cuts
            and (is_last_chance or sighting.is_certain or cut.key in earlier)
        }
        rejected = survey.reject_blamed_cuts() if is_last_chance and not cuts else False
        passed = survey.passed - self.owned - self._read - self._keyed - recurring
        if not (cuts or passed or recurring - self.owned or rejected or survey.has_new_facts):
            return False
        self.cuts |= cuts
        self._passed |= passed
        self.owned |= recurring | passed
        self.suspects -= self.owned
        return self._note_change()

    def wants_another_run(self, earlier_suspects: set[StateName]) -> bool:
        """Whether the last run has changed state whose readers no run has looked for yet."""
        is_new = bool(self.suspects - earlier_suspects) and self._rounds < _MAX_ROUNDS
        self._rounds += is_new
        return is_new

    def _note_change(self) -> bool:
        self._rounds += 1
        self.hidden = hidden_attributes(self.owned)
        return True
