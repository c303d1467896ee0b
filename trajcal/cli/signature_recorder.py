"""`make signatures`: record the argument types of the kernels that the sample study's commands call."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from trajcal.base.kernels import list_dispatchers
from trajcal.cli.sample_builder import build_sample_study
from trajcal.workflows.precompilation import SIGNATURES_PATH, encode_type


def main() -> None:
    """Build the sample study with an empty kernel cache, and write the signatures, slowest to compile first."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.environ["NUMBA_CACHE_DIR"] = temporary_directory
        build_sample_study(Path(temporary_directory, "sample"))

    def measure_compile_time(dispatcher: Any) -> float:
        return sum(metadata["timers"]["compiler_lock"] for metadata in dispatcher.get_metadata().values())

    lines = []
    for dispatcher in sorted(list_dispatchers(), key=measure_compile_time, reverse=True):
        name = f"{dispatcher.py_func.__module__}.{dispatcher.py_func.__name__}"
        signatures = [list(map(encode_type, signature)) for signature in dispatcher.signatures]
        lines.append(f"{json.dumps(name)}: {json.dumps(signatures)}")
    SIGNATURES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
