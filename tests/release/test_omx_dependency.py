import sys

import pandas as pd
import pytest

from trajcal.base.errors import InputError
from trajcal.release.omx import write_omx


def test_omx_export_names_the_missing_dependency(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(InputError, match="needs h5py"):
        write_omx(tmp_path / "flows.omx", pd.DataFrame(), [], {})
