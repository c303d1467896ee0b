"""Privacy page: stored data, release log, erasure and retention."""

from trajcal.release.inventory import privacy
from trajcal.ui.panels import privacy as panels
from trajcal.ui.shell import render_page
from trajcal.ui.widgets import render_command_line

with render_page("Privacy") as study:
    summary = privacy(study)
    panels.render_privacy_metrics(summary)
    panels.render_privacy_actions(study, summary)
    panels.render_stored_data(study, summary)
    panels.render_release_log(study, summary)
    panels.render_erasure_log(study, summary)
    render_command_line(study, "privacy")
