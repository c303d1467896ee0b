"""Quality page: per-user quality scores and the selection of test data."""

from trajcal.mobility.steps import DIARIES
from trajcal.ui.jobs import require_records, require_result
from trajcal.ui.panels import quality
from trajcal.ui.shell import render_page
from trajcal.ui.widgets import render_view_selector

PANELS = {
    "Scores": quality.render_score_distribution,
    "After cleaning": quality.render_cleaned_scores,
    "What scores follow": quality.render_score_correlations,
}

with render_page("Quality") as study:
    require_records(study, needs_towers=True)
    view = render_view_selector(*PANELS, "Test selection")
    if view in PANELS:
        PANELS[view](study, quality.render_scorer_selector(study), require_result(study, DIARIES))
    else:
        quality.render_test_selection(study)
