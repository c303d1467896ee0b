"""The statements that accompany counts from a feed with incidents or rotating ids."""

from trajcal.base.formatting import format_count
from trajcal.incidents.schedule import TRANSIENT_KINDS, UNKNOWN_TOWERS
from trajcal.people.period import StudyPeriod

_ROTATION_STATEMENTS = {
    1: "User ids change daily. Totals are estimated for each day, but no person can be followed to the next: nights "
    "spent, repeat visits and differences between a person's days are unknown, commuters cannot be told from day "
    "visitors, and homes and workplaces rest on one day.",
    7: "User ids change weekly. Totals are estimated for each week, but no person can be followed to the next: a visit "
    "that spans the change counts as two shorter ones, and repeat visits are unknown.",
}


def describe_limitations(period: StudyPeriod) -> list[str]:
    """Return sentences on how incidents and rotating ids affect the counts; none for a complete feed.

    Args:
        period: Days that the counts cover, with their incidents.
    """
    sentences = []
    missing_count = int(period.is_missing.sum())
    absent_day_count = int(period.days[-1] - period.days[0] + 1 - len(period.days))
    missing_spans = [format_count(absent_day_count, "day")] * (absent_day_count > 0)
    missing_spans += [format_count(missing_count, "hour")] * (missing_count > 0)
    if missing_spans and len(period.incidents.select_kinds(*TRANSIENT_KINDS)):
        sentences.append(f"Too few records were delivered for {' and '.join(missing_spans)}: missing, not zero.")
    if corrected_count := int(((period.compute_lost_shares(*TRANSIENT_KINDS) > 0) & ~period.is_missing).sum()):
        sentences.append(
            f"Counts for {format_count(corrected_count, 'hour')} with an incident are corrected, have wider "
            "intervals, and are flagged in the column incident."
        )
    is_mean_day = period.select_mean_days()
    if not period.is_complete_day[is_mean_day].all():
        sentences.append("No day is complete, so means over days include incidents.")
    elif not is_mean_day.all():
        sentences.append(f"Means over days use only the {format_count(int(is_mean_day.sum()), 'complete day')}.")
    if unknown_share := period.compute_lost_shares(UNKNOWN_TOWERS).max():
        sentences.append(
            f"The tower table lacks the towers of {unknown_share:.0%} of the records. The blocks that they serve are "
            "undercounted and their neighbours overcounted, so all rows are flagged. Import a complete tower table."
        )
    if period.incidents.id_period_days:
        sentences.append(_ROTATION_STATEMENTS[period.incidents.id_period_days])
    return sentences


def describe_unresolved_lengths(min_length_km: int) -> list[str]:
    """Return the sentence on the omitted trip lengths, or none if no length is omitted.

    Args:
        min_length_km: Lower edge of the first class of lengths in the table `travel`.
    """
    if not min_length_km:
        return []
    return [
        f"Trips under {min_length_km} km are omitted from the lengths: the network cannot resolve most of them. Totals "
        "include only those that it does."
    ]
