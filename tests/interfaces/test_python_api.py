import inspect
import subprocess
import sys

import pytest

import trajcal
from tests.support import make_day_records
from trajcal.base.lazy_imports import resolve_import
from trajcal.base.settings import replace_flags
from trajcal.catalog import EXPORTS, STEPS
from trajcal.pipeline.command import COMMANDS_BY_FUNCTION


def test_every_command_is_an_api_function_with_its_options_as_keywords():
    for command in COMMANDS_BY_FUNCTION.values():
        parameters = inspect.signature(getattr(trajcal, command.python_name)).parameters
        assert list(parameters) == [*(argument.name for argument in command.arguments), *command.settings.model_fields]
    method = inspect.signature(trajcal.clean).parameters["method"]
    assert (method.kind, method.default) == (inspect.Parameter.KEYWORD_ONLY, "hmm")


def test_every_public_name_can_be_imported():
    assert {"Study", "Network", "InputError", "clean", "table"} <= set(trajcal.__all__)
    assert all(callable(getattr(trajcal, name)) for name in trajcal.__all__)
    with pytest.raises(AttributeError):
        trajcal.cleen  # noqa: B018


def test_api_functions_are_the_declared_implementations():
    for name, command in COMMANDS_BY_FUNCTION.items():
        assert getattr(trajcal, name) is resolve_import(command.function)
    assert inspect.getsourcefile(inspect.unwrap(trajcal.train)).endswith("training.py")
    assert "stable_minutes: " in trajcal.clean.__doc__


def test_every_lazy_reference_resolves_to_a_function():
    references = [step.rebuild_function for step in STEPS.values() if step.rebuild_function]
    references += [export.iter_frames for _, export in EXPORTS.values()]
    references += [command.format_result for command in COMMANDS_BY_FUNCTION.values() if command.name]
    assert all(inspect.isfunction(resolve_import(reference)) for reference in references)


def test_importing_the_package_loads_no_third_party_library():
    script = "import sys, trajcal; print({'numpy', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda study: trajcal.clean(study, stable_minutes=-1), "`stable_minutes`: Input should be greater than 0"),
        (lambda study: trajcal.clean(study, metod="hmm"), "`metod`: no such setting"),
        (lambda study: trajcal.table(study, "records"), "`individual=True`"),
        (lambda study: trajcal.import_records(study.path.parent / "new", make_day_records("2024-03-04")), "`timezone`"),
    ],
)
def test_errors_name_the_python_parameter(village, call, message):
    with pytest.raises(trajcal.InputError, match=message) as raised:
        call(village)
    assert "--" not in str(raised.value)


def test_flag_replacement_skips_commands_and_file_names():
    message = "Give --test-from, or run `trajcal check S --repair` on a--b.csv."
    assert replace_flags(message, str.upper) == "Give TEST_FROM, or run `trajcal check S --repair` on a--b.csv."
