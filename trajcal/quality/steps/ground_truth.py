"""Import of each user's known noise share, from a simulation or a field trial, for validating the scores."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from trajcal.base.errors import InputError
from trajcal.base.files import hash_file
from trajcal.ingest import column_aliases
from trajcal.ingest.columns import find_roles, list_assigned_columns
from trajcal.ingest.steps import RECORDS
from trajcal.ingest.table import open_table
from trajcal.ingest.values import normalize_ids, parse_numbers
from trajcal.pipeline.api import expose_command
from trajcal.pipeline.command import OutputLine
from trajcal.quality.steps import TRUTH, TruthSummary
from trajcal.study import Artifact, Study


@expose_command
def import_truth(study: Study, file: str | Path) -> Artifact[TruthSummary]:
    """Import each user's known noise share. The Quality page shows it; no method reads it.

    Args:
        study: Study with records.
        file: Table with the columns `user_id` and `noise_share`.
    """
    table = open_table(Path(file).expanduser())
    roles = find_roles(table, column_aliases.TRUTH, {}, "")
    if len(roles) < len(column_aliases.TRUTH):
        raise InputError(f"{table.path.name} needs the columns user_id and noise_share.")
    users = RECORDS.get_or_build(study).read_frame("users")

    def write_truth(directory: Path) -> TruthSummary:
        truth = pd.concat(
            pd.DataFrame(
                {
                    "user_id": normalize_ids(batch.columns[roles["user"][0]]).to_pandas(),
                    "true_noise": parse_numbers(batch.columns[roles["noise"][0]]),
                }
            )
            for batch in table.iter_batches(list_assigned_columns(roles))
        )
        matched = users.merge(truth.dropna().drop_duplicates("user_id"))[["user", "true_noise"]]
        if matched.empty:
            raise InputError(f"None of the users in {table.path.name} is in the study.")
        matched.to_parquet(directory / "users.parquet")
        return {"users": len(matched)}

    identity = [hash_file(table.path), RECORDS.get_or_build(study).id]
    return TRUTH.select_artifact(study, TRUTH.build_artifact(study, write_truth, parents={}, identity=identity))


def format_truth_result(truth: Artifact[TruthSummary]) -> Iterator[OutputLine]:
    """Yield the lines that `trajcal truth` prints.

    Args:
        truth: Result of `import_truth`.
    """
    yield "Users with a known noise share", truth.summary["users"]
