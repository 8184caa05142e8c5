import pytest

MAX_DELAY_SECONDS = 0.13


@pytest.fixture(scope="session", params=["direct", "delayed"])
def lab(lab, request):
    """Run each page test twice: directly, and through a relay that delays both directions."""
    if request.param == "direct":
        yield lab
    else:
        with lab.delay_traffic(MAX_DELAY_SECONDS) as delayed_lab:
            yield delayed_lab
