"""The chooser: of all that a rule offers for one body, it takes what pays, keeps the contract, and wins the most."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from jaxpasses import ir, targets
from jaxpasses.rewriting import guards, replacing
from jaxpasses.rewriting.offers import Hazard, Miss, Note, Offer
from jaxpasses.rewriting.rules import Rule, Site
from jaxpasses.targets import Gain
from jaxpasses.targets.gain import MARGIN_OVER_A_RIVAL, SHARE_OF_A_TIE


@dataclasses.dataclass(frozen=True, eq=False)
class _Bid:
    """An offer, with the nodes that it replaces and its price here. One without a price is always taken."""

    offer: Offer
    nodes: Sequence[int]
    gain: Gain | None


class Chooser:
    """Decides on each offer before the rule makes the next, so that the rule can plan around what is taken.

    Of offers for the same work, the one that wins most stands, in whichever order they come. The original stays
    unless one of them pays.

    Attributes:
        misses: Why worthwhile offers were refused.
    """

    def __init__(self, site: Site, rivals: Sequence[Rule] = ()) -> None:
        """`rivals` are the rules of other passes, to which work is left if they would win more from it."""
        self._site, self._rivals = site, rivals
        self._taken: dict[int, _Bid] = {}
        self.misses: list[Note] = []

    def choose(self) -> list[Offer]:
        """Each offer comes back with all its remarks among its notes."""
        return [dataclasses.replace(bid.offer, notes=self._notes(bid)) for bid in self._run()]

    def _notes(self, bid: _Bid) -> list[Note]:
        offer = bid.offer
        notes = [Note(place_of(offer), offer.remark), *offer.notes] if offer.remark else list(offer.notes)
        if bid.gain is None:
            return notes
        saving = self._site.share_of_program(bid.gain.saving - bid.gain.cost) / max(len(notes), 1)
        return [note._replace(saving=saving) for note in notes]

    def _run(self) -> list[_Bid]:
        site = self._site
        for proposal in site.rule.propose(site) if site.matches else ():
            miss = self._consider(proposal) if isinstance(proposal, Offer) else proposal
            if miss and miss.reason:
                self.misses.append(Note(place_of(miss), miss.reason, applied=False, holds_up=miss.holds_up))
        return list(dict.fromkeys(self._taken.values()))

    def _consider(self, offer: Offer) -> Miss | None:
        site, nodes = self._site, replacing.all_nodes(offer, self._site.graph)
        if Hazard.NESTS in offer.hazards and not site.budget.allows_nesting(site.graph):
            return None
        bid = _Bid(offer, nodes, offer.price(site.target) if offer.price else None)
        earlier = list(dict.fromkeys(self._taken[node] for node in nodes if node in self._taken))
        if earlier and not _wins_more(bid, earlier):
            return None

        self._charge(earlier, times=-1)
        reason = self._objection(bid)
        if reason is None and not self._is_outbid_by_rivals(bid):
            self._take(bid, earlier)
            return None
        self._charge(earlier)
        return Miss(reason, at=offer.at, holds_up=self._eqns(nodes)) if reason and not earlier else None

    def _take(self, bid: _Bid, displaced: Sequence[_Bid]) -> None:
        for node in (node for other in displaced for node in other.nodes):
            del self._taken[node]
        self._taken.update(dict.fromkeys(bid.nodes, bid))
        self._site.claim(bid.nodes)
        self._charge([bid])

    def _charge(self, bids: Sequence[_Bid], times: int = 1) -> None:
        site = self._site
        for bid in bids:
            site.budget.spend(times * bid.offer.growth)
            if bid.gain and site.rule.min_gain:
                site.losses.share += times * site.share_lost(bid.gain)

    def _objection(self, bid: _Bid) -> str | None:
        """Why not to take an offer. The reason is empty if it is too small a matter for a remark."""
        site, offer, gain = self._site, bid.offer, bid.gain
        if offer.price and gain and not gain.pays(site.rule.min_gain):
            is_notable = gain.is_notable or offer.price(targets.for_platform("cpu")).is_notable
            return gain.shortfall() if is_notable else ""
        if reason := site.need_for_nans(offer) or guards.objection(offer.hazards, place_of(offer), site.context):
            return reason
        if gain is None or not site.rule.min_gain:
            return None
        if not site.pays(gain):
            share = site.losses.share + site.share_lost(gain)
            return f"with this rewrite the program would take {share:.1%} longer on data that lets it skip nothing"
        if offer.growth > max(site.budget.balance, 0):
            return "other rewrites have used up the code that may be added to this program"
        if offer.growth and not site.rule.weighs_own_growth and offer.growth > site.code_allowance(gain.saving):
            return "too small a share of the program's time to repay compiling it again"
        return None

    def _is_outbid_by_rivals(self, bid: _Bid) -> bool:
        """A rival loses only the part of its gain that comes from the work of this offer."""
        if bid.gain is None or not self._rivals:
            return False
        timing, nodes, theirs = self._site.timing, set(bid.nodes), 0.0
        for rule, rival in self._rival_bids:
            if rival.gain and (shared := timing.total(self._eqns(sorted(nodes.intersection(rival.nodes))))):
                if rule.is_asked_for and not self._site.rule.is_asked_for:
                    return True
                theirs += max(rival.gain.net, 0) * shared / timing.total(self._eqns(rival.nodes))
        return theirs > 0 and bid.gain.net < MARGIN_OVER_A_RIVAL * theirs

    @functools.cached_property
    def _rival_bids(self) -> list[tuple[Rule, _Bid]]:
        return [(rule, bid) for rule in self._rivals for bid in Chooser(self._site.for_trying(rule))._run()]

    def _eqns(self, nodes: Sequence[int]) -> list[ir.Eqn]:
        return [self._site.graph.eqns[node] for node in nodes]


def _wins_more(bid: _Bid, earlier: Sequence[_Bid]) -> bool:
    gains = [other.gain for other in earlier if other.gain]
    if bid.gain is None or len(gains) < len(earlier):
        return False
    return bid.gain.net > sum(gain.net + SHARE_OF_A_TIE * gain.cost for gain in gains)


def place_of(proposal: Offer | Miss) -> ir.Eqn:
    assert proposal.at is not None, "a rule that sees a whole body must say where"
    return proposal.at
