"""Background compilation of the kernels."""

import inspect
import json
import os
import pkgutil
import subprocess
import sys

from tests.support import wait_until
from trajcal.workflows.precompilation import decode_type, encode_type, read_signatures

STALE_MESSAGE = "The kernels' signatures are stale. Run `make signatures`."
KERNEL_MODULE = """from trajcal.base.kernels import kernel


@kernel
def add_offset(values, offset):
    return values[0] + offset
"""
# Replaces the recorded signatures in every process, the background ones included.
SITE_CUSTOMIZE = """import pathlib
read_text = pathlib.Path.read_text
pathlib.Path.read_text = lambda path, **kwargs: {!r} if path.stem == "kernel_signatures" else read_text(path, **kwargs)
"""
START_SCRIPT = "from trajcal.workflows.precompilation import start_precompilation; print(start_precompilation())"
PENDING_SCRIPT = "from trajcal.workflows.precompilation import list_pending_kernels; print(list_pending_kernels())"
CALL_SCRIPT = "import numpy, example.offsets; print(example.offsets.add_offset(numpy.ones(1), 2))"


def test_recorded_signatures_match_the_kernels():
    for name, signatures in read_signatures().items():
        try:
            parameters = inspect.signature(pkgutil.resolve_name(name)).parameters
            decoded_signatures = [list(map(decode_type, signature)) for signature in signatures]
        except (ImportError, AttributeError) as error:
            raise AssertionError(STALE_MESSAGE) from error
        for signature, argument_types in zip(signatures, decoded_signatures, strict=True):
            assert len(signature) == len(parameters), STALE_MESSAGE
            assert json.dumps(list(map(encode_type, argument_types))) == json.dumps(signature)
            named_tuples = [argument for argument in argument_types if hasattr(argument, "instance_class")]
            assert all(len(argument) == len(argument.fields) for argument in named_tuples), STALE_MESSAGE


def test_background_processes_fill_the_cache_once_and_skip_stale_entries(tmp_path):
    signatures = {"example.offsets.removed": [[]], "example.offsets.add_offset": [["float64 1C", "int64"]]}
    (tmp_path / "example").mkdir()
    (tmp_path / "example/offsets.py").write_text(KERNEL_MODULE)
    (tmp_path / "sitecustomize.py").write_text(SITE_CUSTOMIZE.format(json.dumps(signatures)))
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "NUMBA_CACHE_DIR": str(tmp_path / "cache"),
        "NUMBA_DEBUG_CACHE": "1",
        "TRAJCAL_PRECOMPILE": "1",
    }

    def run_script(script):
        return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip()

    assert run_script(START_SCRIPT) == "True"
    wait_until(lambda: run_script(PENDING_SCRIPT) == "[]", 180)
    assert run_script(START_SCRIPT) == "False"
    output = run_script(CALL_SCRIPT)
    assert "data loaded from" in output and output.endswith("3.0")
