"""Sentences that report the paired differences between methods."""

import pandas as pd

_VIEW_PHRASES = {"all": "on all steps", "moves": "on moves", "trusted": "on trusted moves"}
_CALIBRATION_PHRASES = {
    "better": "helped",
    "worse": "hurt",
    "no detectable difference": "made no detectable difference",
}
_PAIR_PHRASES = {"better": "beats", "worse": "loses to", "no detectable difference": "is not detectably different from"}


def format_signed(points: float) -> str:
    """Format a number with one decimal, and with a sign unless it rounds to zero.

    Args:
        points: A difference, in percentage points.
    """
    return f"{points:+.1f}" if round(points, 1) else "0.0"


def format_pair_verdict(row: pd.Series) -> str:
    """Describe the paired test of two methods.

    Args:
        row: A row of `Comparison.differences`.
    """
    view_phrase = _VIEW_PHRASES[row["view"]]
    if row["outcome"] not in _PAIR_PHRASES:
        return (
            f"No verdict yet on {row['method']} against {row['baseline']}. The difference {view_phrase} is "
            f"{format_signed(row['top1_points'])} points of Top@1, but one seed cannot show how much of that is "
            "random variation. Train each network with three seeds."
        )
    return (
        f"{row['method']} {_PAIR_PHRASES[row['outcome']]} {row['baseline']} {view_phrase}: {_format_effect_size(row)}."
    )


def format_calibration_verdict(effects: pd.DataFrame, strengths: list[float | None]) -> str:
    """Describe the effect of calibration on one method.

    The verdict uses the most reliable view. The other views count oscillations as targets, which a calibrated model
    stops predicting.

    Args:
        effects: The method's rows of `Comparison.effects`, with the most reliable view last.
        strengths: The strength that each seed selected; None for the paper's calibration.
    """
    row = effects.iloc[-1]
    if all(strength == 0 for strength in strengths):
        return f"{row['method']}: weighting did not help on the validation days, so the model was left as it was."
    if row["outcome"] not in _CALIBRATION_PHRASES:
        return f"{row['method']}: no verdict on calibration from one seed. Train both forms with three seeds."
    outcome = _CALIBRATION_PHRASES[row["outcome"]]
    sentence = f"{row['method']}: calibration {outcome} {_VIEW_PHRASES[row['view']]}, {_format_effect_size(row)}."
    if row["view"] != "all":
        sentence += f" On all steps, oscillation included: {_format_effect_size(effects.iloc[0])}."
    if rejected_count := strengths.count(0):
        sentence += (
            f" Only {len(strengths) - rejected_count} of {len(strengths)} seeds passed the validation check and "
            "used the weights; these figures average over all seeds."
        )
    return sentence


def _format_effect_size(row: pd.Series) -> str:
    points, low, high = (format_signed(row[name]) for name in ("top1_points", "low", "high"))
    return f"{points} points of Top@1 (95% interval {low} to {high})"
