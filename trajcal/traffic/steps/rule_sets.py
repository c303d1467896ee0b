"""Named sets of the analyst's own MLN rules. They have no inputs, so new counts and pruning leave them in place."""

import itertools

from trajcal.base.errors import InputError
from trajcal.study import Study
from trajcal.traffic.steps import RULE_SET


def list_rule_sets(study: Study) -> dict[str, str]:
    """Return the text of each stored rule set, by name.

    Args:
        study: Study to inspect.
    """
    stored = [values for role, values in study.manifest["settings"].items() if role.startswith(f"{RULE_SET.kind}/")]
    return dict(sorted((values["name"], values["text"]) for values in stored))


def read_rule_set(study: Study, name: str) -> str:
    """Return the text of a stored rule set, or raise `InputError`.

    Args:
        study: Study to inspect.
        name: Name of the rule set.
    """
    rule_sets = list_rule_sets(study)
    if name not in rule_sets:
        raise InputError(
            f"--rule-set: the study has no rule set {name!r}; it has {', '.join(rule_sets) or 'none'}. "
            "Give its rules with --rules."
        )
    return rule_sets[name]


def choose_rule_set_name(study: Study, text: str, stem: str = "custom") -> str:
    """Return the name of the stored set with these rules, or else an unused name.

    Args:
        study: Study to inspect.
        text: The rules.
        stem: Preferred name, which is numbered if another set has it.
    """
    rule_sets = list_rule_sets(study)
    candidates = itertools.chain(
        (name for name, stored_text in rule_sets.items() if stored_text == text),
        [stem],
        (f"{stem} {number}" for number in itertools.count(2)),
    )
    return next(name for name in candidates if rule_sets.get(name, text) == text)


def store_rule_set(study: Study, name: str, text: str) -> None:
    """Store rules under a name, replacing any set of that name.

    Args:
        study: A draft of the study.
        name: Name of the rule set.
        text: The rules.
    """
    artifact = RULE_SET.build_artifact(
        study, lambda _: {"name": name}, parents={}, settings={"name": name, "text": text}
    )
    RULE_SET.select_artifact(study, artifact, name)
