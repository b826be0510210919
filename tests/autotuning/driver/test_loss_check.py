import pytest

from zerofit.autotuning.driver.loss_check import Comparison
from zerofit.autotuning.findings import Findings
from zerofit.autotuning.trial import Trial

BASE = [4.0, 3.9, 3.7, 3.6, 3.4, 3.3]


def trial(losses, checksum=1.0):
    return Trial(None, False, "ok", "", "", 1, 0, Findings(losses=losses, weights_checksum=checksum))


@pytest.mark.parametrize(
    ("other", "says"),
    [
        (trial([loss * 1.002 for loss in BASE]), None),
        (trial([4.4, 3.6, 4.1, 3.4, 3.9, 3.2]), None),  # other data
        (trial([loss * 1.05 for loss in BASE]), "5.0% from the first trial's"),
        (trial([loss * 1.05 for loss in BASE], checksum=2.0), None),
        (trial([4.4]), None),
        (trial([4.0, 3.9, None, None, None, None], checksum=2.0), "not finite"),
    ],
)
def test_only_losses_that_are_off_beyond_their_scatter_are_a_problem(other, says):
    problem = Comparison(other, trial(BASE)).problem
    assert says in problem if says else problem is None


def test_no_losses_are_no_agreement():
    assert not Comparison(trial([]), trial(BASE)).agrees
