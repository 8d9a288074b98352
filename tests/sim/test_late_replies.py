"""This machine sleeps between a call and its reply, which is then hours old."""

import pytest

from tests.sim.cloud import SimLink, SimProvider

HOUR = 3600


@pytest.fixture
def sleep_in(h, monkeypatch):
    """The machine sleeps for eight hours once a chosen reply is on its way. Gives the list of such replies."""

    def delay(owner, method, chosen=lambda _reply: True):
        call, late = getattr(owner, method), []

        async def delayed(*arguments):
            reply = await call(*arguments)
            if not late and chosen(reply):
                late.append(reply)
                h.nap(8 * HOUR)
            return reply

        monkeypatch.setattr(owner, method, delayed)
        return late

    h.grid([100, 100], budget=10, max_pods=1, canary=None)
    return delay


def lets_it_park(h, hours):
    async def script():
        await h.until(lambda: h.cloud.runs)
        h.nap(hours * HOUR)

    return script


def test_a_create(h, sleep_in):
    late = sleep_in(SimProvider, "rent")
    h.play()
    assert late and h.state == "done" and h.spend == pytest.approx(h.ledger, abs=0.25)


def test_a_terminate(h, sleep_in):
    late = sleep_in(SimProvider, "release")
    h.play()
    assert late and h.spend == pytest.approx(h.ledger, abs=0.05)


def test_a_start(h, sleep_in):
    late = sleep_in(SimProvider, "resume")
    h.play(lets_it_park(h, hours=3))
    assert late and h.state == "done" and h.spend == pytest.approx(h.ledger, abs=0.05)


def test_a_pods_word_on_how_long_ago_it_parked(h, sleep_in):
    late = sleep_in(SimLink, "hello", lambda hello: hello.parked_ago)
    h.play(lets_it_park(h, hours=12))
    assert late and h.state == "done" and h.spend == pytest.approx(h.ledger, rel=0.2)


def test_a_bill_that_has_no_record_of_the_pod_yet(h, sleep_in, monkeypatch):
    async def nothing_so_far(_provider, _pod_id, _since):
        return 0.0

    async def script():
        await h.until(lambda: h.cloud.runs)
        h.cloud.ours[0].dies_at = h.now() + 50
        h.nap(600)

    monkeypatch.setattr(SimProvider, "billed", nothing_so_far)
    late = sleep_in(SimProvider, "billed")
    h.play(script)
    lost = h.cloud.ours[0]
    assert late and h.ledger_of(lost.name).spend(h.now()) >= lost.cost
