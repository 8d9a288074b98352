"""The ledger, judged by a model of what a provider really charges for a pod."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetd.billing.ledger import BILL_LAG_SECONDS, STOP_SECONDS, Guess, Ledger

ROUNDING = 1e-6
REPLY_SECONDS = 10
ORDERED_AT = 1000
WAITS = st.sampled_from([0, 1, 7, 40, 600, 3000, 5000, 40_000])
# The ledger allows an hour for these two together.
START_DELAYS = st.sampled_from([0, 1, 40, 600])
BILL_LAGS = st.sampled_from([0, 600, BILL_LAG_SECONDS - 601])
lives = settings(max_examples=60, deadline=None)


class TrueBill:
    """The provider's side: each change of the pod's rate, at its exact time."""

    def __init__(self):
        self._changes = []

    def set_rate(self, at, rate):
        self._changes.append((at, rate))

    def total(self, until):
        dollars = 0
        for at, rate in reversed(self._changes):
            if at < until:
                dollars += rate * (until - at) / 3600
                until = at
        return dollars


class Life:
    """Random things happen to a pod. The ledger is told only what the daemon would learn, and late."""

    def __init__(self, data):
        self._draw = data.draw
        self.rate = self._draw(st.sampled_from([0.2, 3, 40]))
        self.disk_rate = self._draw(st.sampled_from([0, 0.01, 0.1]))
        self.now = ORDERED_AT
        self.bill, self.ledger = TrueBill(), Ledger.opened(self.rate, self.now)
        self.stopped_at = self.noticed_at = None
        self._become_running()

    def wait(self):
        self.now += self._draw(WAITS)

    def step(self):
        always = [self.is_listed, self.daemon_returns, self.is_terminated]
        choices = {
            "running": [*always, self.changes_price, self.stops_in_view, self.stops_unseen],
            "parked": [*always, self.is_started, self.is_started_by_someone_else, self.bill_is_read],
            "gone": [self.bill_is_read],
        }
        by_name = {choice.__name__: choice for choice in choices[self.state]}
        self.wait()
        by_name[self._draw(st.sampled_from(list(by_name)))]()

    def _become_running(self):
        self.now += self._draw(START_DELAYS)
        self.bill.set_rate(self.now, self.rate)
        self.state = "running"

    def is_listed(self):
        lag = self._draw(st.sampled_from([0, 30]))
        self.ledger = self.ledger.confirm(begun_by=self.now, until=self.now - lag)

    def daemon_returns(self):
        self.ledger = self.ledger.mark_unattended(self.now - self._draw(WAITS), self.now)

    def changes_price(self):
        self.rate *= 1.5
        self.bill.set_rate(self.now, self.rate)
        self.ledger = self.ledger.change_rate(self.rate, self.now, running=True)

    def is_terminated(self):
        self.bill.set_rate(self.now, 0)
        self.wait()
        self.ledger, self.state = self.ledger.close(self.now), "gone"

    def stops_in_view(self):
        self._stop(None)

    def stops_unseen(self):
        has_watchdog = self._draw(st.booleans())
        # Without a watchdog, a pod can run past its timers.
        error = self._draw(WAITS) if has_watchdog else self._draw(WAITS) - self._draw(WAITS)
        self._stop(Guess(self.now + error, has_watchdog))

    def _stop(self, guess):
        keeps_disk = self._draw(st.booleans())
        self.bill.set_rate(self.now, self.disk_rate if keeps_disk else 0)
        self.stopped_at, self.state = self.now, "parked" if keeps_disk else "gone"
        self.wait()
        self.noticed_at, disk_rate = self.now, self.disk_rate if keeps_disk else None
        self.ledger = self.ledger.stop(self.now, disk_rate=disk_rate, due_at=self.stopped_at, guess=guess)

    def is_started(self):
        self.ledger = self.ledger.change_rate(self.rate, self.now, running=True)
        self._become_running()
        if self._draw(st.booleans()):
            self.tells_its_stop_time()
            self.ledger = self.ledger.settle_guesses()

    def is_started_by_someone_else(self):
        last_seen_parked = self.now
        self._become_running()
        self.wait()
        self.ledger = self.ledger.start_unseen(self.rate, after=last_seen_parked, by=self.now)

    def tells_its_stop_time(self):
        error = self._draw(st.sampled_from([-STOP_SECONDS, 0, REPLY_SECONDS]))
        self.ledger = self.ledger.with_stop_time(self.stopped_at + error)

    def bill_is_read(self):
        lag = self._draw(BILL_LAGS)
        self.ledger = self.ledger.with_bill(self.bill.total(self.now - lag), self.now)

    def cost(self):
        return self.ledger.cost(self.now)

    def check(self):
        low, high = self.cost()
        assert low - ROUNDING <= self.bill.total(self.now) <= high + ROUNDING
        assert low - ROUNDING <= self.ledger.spend(self.now) <= high + ROUNDING


def after_an_unseen_stop(data):
    life = Life(data)
    for _ in range(2):
        life.wait()
        life.is_listed()
    life.wait()
    life.stops_unseen()
    life.wait()
    assert life.ledger.guess
    return life


@pytest.mark.slow
@settings(lives, max_examples=200)
@given(st.data())
def test_the_true_bill_and_the_spend_lie_between_low_and_high_throughout_a_pods_life(data):
    life = Life(data)
    for _ in range(10):
        life.step()
        life.check()
        assert all(each.latest_end is not None for each in life.ledger.intervals[:-1])


@lives
@given(st.data())
def test_a_listing_only_narrows_the_cost(data):
    life = Life(data)
    for _ in range(3):
        life.step()
    before = life.cost()
    life.is_listed()
    assert life.cost().low >= before.low and life.cost().high == before.high


@lives
@given(st.data(), WAITS)
def test_a_true_latest_stop_only_narrows_the_cost(data, later):
    life = after_an_unseen_stop(data)
    before = life.cost()
    life.ledger = life.ledger.with_latest_stop(life.stopped_at + later)
    life.check()
    assert life.cost().low == before.low and life.cost().high <= before.high


# A stop time or a bill overrules the timers, because a watchdog can fail. So either may raise a guess that was right.


@lives
@given(st.data())
def test_a_true_stop_time_narrows_the_cost_to_within_seconds(data):
    life = after_an_unseen_stop(data)
    before = life.cost()
    life.tells_its_stop_time()
    life.check()
    uncertainty = life.rate * (REPLY_SECONDS + STOP_SECONDS) / 3600
    assert life.cost().low >= before.low
    assert life.cost().high <= before.high + uncertainty + ROUNDING


@lives
@given(st.data())
def test_a_true_bill_only_narrows_what_was_seen_and_charges_no_more_than_it_shows(data):
    life = after_an_unseen_stop(data)
    before, spend_before = life.cost(), life.ledger.spend(life.now)
    if_it_ran_until_noticed = life.rate * (life.noticed_at - ORDERED_AT) / 3600
    if_it_ran_until_noticed += life.ledger.rate * (life.now - life.noticed_at) / 3600
    life.bill_is_read()
    life.check()
    assert life.cost().low >= before.low - ROUNDING
    assert life.cost().high <= if_it_ran_until_noticed + ROUNDING
    assert life.ledger.spend(life.now) <= max(spend_before, life.bill.total(life.now)) + ROUNDING


@lives
@given(st.data())
def test_a_refused_start_changes_nothing(data):
    life = after_an_unseen_stop(data)
    life.is_listed()
    if life.state == "parked":
        started = life.ledger.change_rate(life.rate, life.now, running=True)
        assert started.is_running and started.undo_start(life.now) == life.ledger
    assert life.ledger.undo_start(life.now) == life.ledger
