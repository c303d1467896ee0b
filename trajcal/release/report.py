"""The study report: one self-contained HTML file that contains only aggregates."""

import datetime as dt
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from trajcal.base.errors import InputError
from trajcal.people.disclosure_control import describe_disclosure_control
from trajcal.pipeline.api import expose_with_options
from trajcal.pipeline.arguments import validate_output_path
from trajcal.pipeline.command import OutputLine
from trajcal.pipeline.step import STEPS, find_stale_cause
from trajcal.release import report_sections
from trajcal.release.audit_log import log_release
from trajcal.release.report_context import ReportContext, ReportElement
from trajcal.release.report_html import ReportContent, render_report
from trajcal.release.settings import ReportSettings
from trajcal.study import Artifact, Study
from trajcal.study.atomic_export import export_atomically

_SECTIONS = {
    "Intake": report_sections.iter_intake_section,
    "Incidents": report_sections.iter_incidents_section,
    "Blocks": report_sections.iter_blocks_section,
    "Noise": report_sections.iter_noise_section,
    "People": report_sections.iter_people_section,
    "Quality scores": report_sections.iter_scores_section,
    "Review": report_sections.iter_review_section,
    "Next-place prediction": report_sections.iter_prediction_section,
    "Forecast of places": report_sections.iter_multi_step_section,
    "Traffic": report_sections.iter_traffic_section,
}


class ReportResult(TypedDict):
    """The result of `report`."""

    file: str
    sections: list[str]


@expose_with_options(ReportSettings)
def report(study: Study, out: str | Path, settings: ReportSettings) -> ReportResult:
    """Write an HTML report of the study's intake, incidents, blocks, noise, people, scores, predictions and traffic.

    Args:
        study: Study to report on. Sections without results are omitted.
        out: Output file, ending in `.html`.
        settings: The options, passed as keywords: suppression threshold, and whether to write only the intake section.

    Returns:
        The file and the names of its sections.
    """
    out = validate_output_path(out)
    if out.suffix.lower() not in {".html", ".htm"}:
        raise InputError(f"The report is an HTML file, so {out.name} should end in .html.")
    context = ReportContext(study, settings.min_users, settings.recipient)
    names = ["Intake", "Incidents"] if settings.intake_only else _SECTIONS
    sections = {name: elements for name in names if (elements := list(_SECTIONS[name](context)))}
    if not sections:
        raise InputError("The study has nothing to report yet.")
    report_type = "Intake report" if settings.intake_only else "Report"
    content = ReportContent(
        title=f"{report_type} on {study.path.name}" + (" (synthetic data)" if study.manifest.get("synthetic") else ""),
        created_at=dt.datetime.now(dt.UTC),
        findings={} if settings.intake_only else _collect_findings(study),
        disclosure_statement=describe_disclosure_control(settings.min_users),
        sections={
            name: [*_describe_stale_artifacts(study, elements), *elements] for name, elements in sections.items()
        },
    )
    with export_atomically(study, out, private=False) as temporary_path:
        temporary_path.write_text(render_report(content), "utf-8")
        log_release(study, "report", str(out), settings.to_json_dict())
    return {"file": str(out), "sections": list(sections)}


def format_report_result(result: ReportResult) -> Iterator[OutputLine]:
    """Yield the command-line output of `report`.

    Args:
        result: Output of `report`.
    """
    yield "File", result["file"]
    yield "Sections", ", ".join(result["sections"])


def _collect_findings(study: Study) -> dict[str, str]:
    """Return each selected artifact's one-line finding, as on the Overview page."""
    artifacts = [(step, step.get_selected(study)) for step in STEPS.values()]
    return {
        step.title.capitalize(): step.format_headline(artifact.summary)
        for step, artifact in artifacts
        if artifact and step.format_headline
    }


def _describe_stale_artifacts(study: Study, elements: Sequence[ReportElement]) -> list[str]:
    artifacts = [element for element in elements if isinstance(element, Artifact)]
    causes: Mapping[str, str | None] = {
        STEPS[artifact.kind].title: find_stale_cause(study, artifact) for artifact in artifacts
    }
    return [f"Stale {title}: {cause} since." for title, cause in causes.items() if cause]
