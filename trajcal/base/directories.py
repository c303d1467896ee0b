"""The directories of the dashboard's files, the sample files, the studies and the importable data."""

import os
from pathlib import Path


def get_app_directory() -> Path:
    """Return the directory of `app.py`: inside the package when installed from a wheel, otherwise the checkout."""
    package_directory = Path(__file__).resolve().parent.parent
    return package_directory / "_app" if (package_directory / "_app").is_dir() else package_directory.parent


def get_sample_directory() -> Path:
    """Return the directory of the synthetic sample files and the sample study's archive."""
    return get_app_directory() / "data_samples"


def get_studies_directory() -> Path:
    """Return the directory of the sample study and new studies: `TRAJCAL_STUDIES`, by default `~/trajcal-studies`."""
    return Path(os.environ.get("TRAJCAL_STUDIES") or "~/trajcal-studies").expanduser().absolute()


def get_data_directory() -> Path:
    """Return the directory to which paths typed in a page are confined: `TRAJCAL_DATA`, by default the working
    directory.
    """
    return Path(os.environ.get("TRAJCAL_DATA") or Path.cwd()).expanduser().resolve()
