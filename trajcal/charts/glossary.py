"""Definitions of trajcal's terms: the source of the pages' tooltips and of `docs/glossary.md`."""

import re

DOMAIN_TERMS = {
    "Record": "One observation of a phone: a user, a time and a tower.",
    "User": "One subscriber's phone. Pages show a number that the study assigns, never the operator's id.",
    "Tower": "One antenna: a row of the tower table. Operators call it a cell.",
    "Site": "A position with one or more towers.",
    "Oscillation": "Changes of serving tower that make a stationary phone appear to move.",
    "Place": "A location at which one user stays, inferred from the distribution of serving towers there.",
    "Stay": "A time interval that a user spends at one place.",
    "Trip": "The movement from one stay to the next.",
    "Diary": "One user's stays, trips and gaps, from the first record to the last.",
    "Gap": "Time in a diary that is unknown, was not delivered, or was spent outside the covered area.",
    "Inferred stay": "A return home during a long silence, which no record shows.",
    "Segment": "A user's type: resident, commuter, overnight visitor, day visitor, through, machine or unknown.",
    "Incident": "A time span in which the feed lacks records: all, a share, or those of some users or towers.",
    "Outage": "An incident in which some towers have no records while the rest of the city does.",
    "Complete day": "A day that lacks under 1% of its records. Means over days use only these.",
    "Rotating ids": "User ids that the operator replaces daily or weekly.",
    "Purpose": "Whether a stay is at home, at work or at another place. A trip has the purpose of its destination.",
    "Machine": "A meter or other fixed device. It is flagged, and excluded from figures about people.",
    "Face": "A minimal polygon enclosed by roads. Faces are merged into blocks.",
    "Block": "An area in which people are counted and predicted: a street block, a zone or a site's Voronoi polygon.",
    "Outer zone": "A block for everything outside the map in one compass direction.",
    "Slot": "Half an hour of a local day.",
    "Visit": "A user's arrival in a block, or first slot of a day there. Predictors read and predict visits.",
    "Split": "The division of days into training, validation and test.",
    "Scorer": "A method that gives each user a quality score.",
    "Calibration": "Weighting training examples by the quality of the records that they come from.",
    "Run": "One next-place model, trained and tested with one seed.",
    "Sweep": "Runs of one model over a grid of settings, compared on the validation days.",
    "Target": "A visit that a model has to predict.",
    "Cell": "An area with traffic counts.",
    "Class": "In traffic, a band of relative deviation of a cell's count from its mean.",
    "Volume": "A cell's count in one time step, in the units of the data.",
    "Seasonal baseline": "A cell's mean count at each time of day, over recent working days or recent days off.",
    "Capacity": "The count per time step above which a cell is overloaded.",
    "Nowcast": "A forecast of the next hours' volumes, issued from the latest count.",
    "Miss cost": "The cost of a missed overload relative to a false alarm. It sets the alert threshold.",
    "Alert": "A warning that a cell is likely to exceed its capacity at some time in a day.",
    "Collective rule": "A rule that couples the forecasts of two cells.",
    "Markov logic network": "A set of weighted rules that together give each cell's class a probability.",
    "Present population": "The people in a block at one moment, whether or not their phones are observed then.",
    "Flow": "The trips from one block to another, or inside one.",
    "District": "A group of nearby blocks, merged so that each row of a table has enough users.",
    "Pseudonym": "A keyed hash that replaces a user's id, and differs for each recipient of a table.",
    "Contribution bound": "The most that one user adds to a released row of counts. The noise is scaled to it.",
    "Disclosure control": "The threshold and noise applied to every count of users before it leaves a study.",
}

METRIC_TERMS = {
    "Noise share": "The share of a user's records that the cleaner classifies as oscillation.",
    "Records corrected": "The share of all records that the cleaner classifies as oscillation.",
    "Radius": "The distance from an estimated position within which the true position lies with 80% probability.",
    "Unobserved trips": "The estimated share of trips that were not detected because the phone had no records then.",
    "Score": "A user's data quality, from 0 for very noisy to 1 for clean.",
    "Radius of gyration": "A user's typical distance from the centre of their movements.",
    "Entropy": "How evenly time or classes are distributed, in bits. Each bit doubles the equally likely choices.",
    "Kappa": "Fleiss' measure of agreement between reviewers: 0 is chance agreement, and 1 is full agreement.",
    "Rank correlation": "Spearman's measure of whether two figures put users in the same order, from −1 to 1.",
    "Top@k": "The share of targets whose true block is among a model's k most probable blocks.",
    "MRR": "The mean of 1 ÷ the rank of the true block: 1 if it always comes first, 0.5 if always second.",
    "GEO-BLEU": "How closely a predicted day's short sequences of places match the real day's, from 0 to 1.",
    "DTW": "Dynamic time warping: the distance between a predicted and a real day, once their timing is aligned.",
    "Accuracy": "The share of forecasts with the correct class.",
    "Macro-F1": "The harmonic mean of precision and recall, averaged over classes. Rare classes have equal weight.",
    "Fano's bound": "The highest accuracy that any forecaster could reach, given the entropy.",
    "Hits": "Days on which a cell had an alert and exceeded its capacity.",
    "Misses": "Days on which a cell exceeded its capacity without an alert.",
    "False alarms": "Days on which a cell had an alert and stayed within its capacity.",
    "Volume error": "The sum of a forecast's absolute errors, as a share of the sum of the true volumes.",
    "Random walk": "The baseline that forecasts each cell to stay in its current class.",
}

STUDY_TERMS = {
    "Study": "A directory that holds one city's data and all results computed from it.",
    "Step": "One kind of computation, declared once with its inputs, settings, tables and summary.",
    "Frozen days": "The days that were last cleaned jointly, and that an update does not clean again.",
    "Result": "The stored output of a step. In the code it is an `Artifact`.",
    "Source": "One imported file, as the study stores it.",
    "Role": "A key in the manifest that names one selected result, such as `clean` or `scores/paper`.",
    "Selected": "The most recently requested result of a role.",
    "Current": "Computed from inputs that are all still selected. Otherwise a result is stale.",
    "Shard": "A fixed group of 2,048 users: the unit of parallel processing and of memory use.",
    "Tracks": "Many users' rows as flat columns, sorted by user and time.",
    "Kernel": "A function that Numba compiles.",
    "Job": "Commands that a page runs in a background process.",
}

# Regular expressions for the labels that differ from their term.
_LABEL_PATTERNS = {
    "Top@k": r"top@\d+|top@k",
    "Macro-F1": r"macro.f1",
    "Radius of gyration": "gyration",
    "Fano's bound": r"fano|\bbound\b",
}


def find_definition(label: str) -> str | None:
    """Return the definition of the first metric that a label mentions, or None.

    Args:
        label: Column heading, axis title or metric label. Matching ignores case.
    """
    matches = []
    for term, definition in METRIC_TERMS.items():
        if match := re.search(_LABEL_PATTERNS.get(term, rf"\b{term}\b"), label, re.IGNORECASE):
            matches.append((match.start(), definition))
    return min(matches)[1] if matches else None


def render_glossary() -> str:
    """Render the glossary as the Markdown of `docs/glossary.md`."""
    lines = ["# Glossary", "", "<!-- Written by `make reference` from trajcal/charts/glossary.py. -->"]
    for title, terms in (
        ("Domain terms", DOMAIN_TERMS),
        ("Figures", METRIC_TERMS),
        ("The study and the code", STUDY_TERMS),
    ):
        lines += ["", f"## {title}", "", "| Term | Meaning |", "|---|---|"]
        lines += [f"| {term} | {definition} |" for term, definition in terms.items()]
    return "\n".join(lines) + "\n"
