"""All steps, commands and exportable tables. Every interface imports this module, which registers the declarations."""

# In data-flow order, which is also the order of `trajcal --help`. No `steps` module imports pandas, Numba or torch.
# isort: off
import trajcal.ingest.steps
import trajcal.incidents.steps
import trajcal.blocks.steps
import trajcal.cleaning.steps
import trajcal.mobility.steps
import trajcal.people.steps
import trajcal.quality.steps
import trajcal.review.steps
import trajcal.prediction.steps
import trajcal.traffic.steps
import trajcal.simulate.steps
import trajcal.release.steps
import trajcal.workflows.steps  # noqa: F401

# isort: on
from trajcal.pipeline.command import COMMANDS
from trajcal.pipeline.step import EXPORTS, STEPS

__all__ = ["COMMANDS", "EXPORTS", "STEPS"]
