"""The study directory: a manifest, and immutable artifacts identified by their inputs and settings."""

from trajcal.study.artifact import Artifact
from trajcal.study.study import Study

__all__ = ["Artifact", "Study"]
