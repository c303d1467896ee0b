"""Faults of the simulated feed, which remove records or towers after the network has produced them."""

from dataclasses import dataclass

import numpy as np

from trajcal.simulate.settings import IncidentSpec
from trajcal.simulate.signalling import SimulatedNetwork


@dataclass(frozen=True)
class SimulatedIncident:
    """An incident with its affected towers and users.

    Attributes:
        spec: Kind, time span and share.
        is_tower_affected: Mask of shape (towers,).
        is_user_affected: Mask of shape (users,).
        loss_probability: Probability of losing a record of an affected user at an affected tower within the span.
    """

    spec: IncidentSpec
    is_tower_affected: np.ndarray
    is_user_affected: np.ndarray
    loss_probability: float

    def sample_lost_records(self, records: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a mask of the records that are not delivered.

        Args:
            records: Array of `RECORD_DTYPE`, with seconds counted from the first midnight.
            rng: Random generator.
        """
        is_lost = (self.spec.start_s <= records["second"]) & (records["second"] < self.spec.end_s)
        is_lost &= self.is_tower_affected[records["tower"]] & self.is_user_affected[records["person"]]
        is_lost[is_lost] = rng.random(is_lost.sum()) < self.loss_probability
        return is_lost


def sample_incident(
    spec: IncidentSpec, radio: SimulatedNetwork, user_count: int, rng: np.random.Generator
) -> SimulatedIncident:
    """Choose the towers and users that an incident affects.

    An outage, like a failed collector, covers the sites nearest to a random site. Unknown towers, like a region left
    out of an export, are the outermost sites in a random direction.

    Args:
        spec: Kind, time span and share.
        radio: The simulated network.
        user_count: Number of users.
        rng: Random generator.
    """
    is_site_affected, is_user_affected = np.ones(len(radio.sites), bool), np.ones(user_count, bool)
    loss_probability = 1.0
    match spec.kind:
        case "partial_delivery":
            loss_probability = spec.share
        case "missing_users":
            is_user_affected = _select_lowest(rng.random(user_count), spec.share)
        case "outage":
            is_site_affected = _select_lowest(np.hypot(*(radio.sites - rng.choice(radio.sites)).T), spec.share)
        case "unknown_towers":
            is_site_affected = _select_lowest(radio.sites @ rng.normal(size=2), spec.share)
            loss_probability = 0.0  # the records are delivered, but the tower table lacks their towers
    return SimulatedIncident(spec, is_site_affected[radio.tower_site], is_user_affected, loss_probability)


def _select_lowest(values: np.ndarray, share: float) -> np.ndarray:
    """Return a mask of the lowest `share` of `values`, with at least one selected."""
    return values.argsort().argsort() < max(round(share * len(values)), 1)
