"""The fields of the errors that users see."""

import json
import pickle

import pytest
from support import ROOT

from launcher.errors import Refused, RunFailed
from launcher.results.report import read_report


@pytest.mark.parametrize("error", [Refused("too few", "Add some."), Refused("too few\n  Add some.")])
def test_the_problem_and_its_remedies_are_fields(error):
    assert (error.cause, error.problem, error.remedies) == ("refused", "too few", ("Add some.",))
    assert str(error) == "too few\n  Add some."


def test_errors_keep_their_fields_through_pickle():
    refused = pickle.loads(pickle.dumps(Refused("too few", "Add some.", "Or ask for less.")))
    assert (refused.problem, refused.remedies) == ("too few", ("Add some.", "Or ask for less."))

    report = read_report(json.loads((ROOT / "tests/formats/1/failed/report.json").read_text()))
    failed = pickle.loads(pickle.dumps(RunFailed(report)))
    assert (failed.cause, failed.exit_code, str(failed)) == ("failed", 1, report["summary"])
