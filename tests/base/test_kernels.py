import subprocess
import sys

import pytest

CALLEE_SOURCE = "from trajcal.base.kernels import inline_kernel\n@inline_kernel\ndef get_constant(): return {}\n"
CALLER_SOURCE = """from sample.callee import get_constant
from trajcal.base.kernels import kernel


@kernel
def double_constant():
    return 2 * get_constant()
"""
CALL_SCRIPT = "from sample.caller import double_constant; print(double_constant())"


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_DEBUG_CACHE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    (tmp_path / "sample").mkdir()
    (tmp_path / "sample/caller.py").write_text(CALLER_SOURCE)
    return tmp_path / "sample"


def call_kernel(package, constant, script=CALL_SCRIPT):
    """Return the last word that a new process prints, and its number of cache hits."""
    (package / "callee.py").write_text(CALLEE_SOURCE.format(constant))
    output = subprocess.check_output([sys.executable, "-B", "-c", script], cwd=package.parent, text=True)
    return output.split()[-1], output.count("data loaded from")


def test_cache_is_invalidated_by_a_change_to_an_imported_file(package):
    assert call_kernel(package, 1) == ("2", 0)
    assert call_kernel(package, 1) == ("2", 1)
    assert call_kernel(package, 21) == ("42", 0)
    assert len(list(package.rglob("*.nbi"))) == 1


def test_unwritable_package_uses_the_user_cache(package, tmp_path):
    (package / "__pycache__").touch()  # unlike permissions, a file in its place also stops root
    assert call_kernel(package, 1) == ("2", 0)
    assert call_kernel(package, 1) == ("2", 1)
    assert list((tmp_path / "user-cache").rglob("*.nbi"))


def test_kernel_runs_without_any_writable_cache(package, tmp_path):
    (package / "__pycache__").touch()
    (tmp_path / "user-cache").touch()
    assert call_kernel(package, 1) == ("2", 0)


def test_numba_cache_settings_are_restored(package):
    script = f"{CALL_SCRIPT}; import numba; print(repr(numba.config.CACHE_DIR))"
    assert call_kernel(package, 1, script)[0] == "''"


def test_numba_is_not_imported_before_the_first_call():
    script = "import sys, trajcal.cleaning.cleaners; print('numba' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "False"
