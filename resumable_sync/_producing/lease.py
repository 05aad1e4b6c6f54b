"""Renews the leases of a process's producers, and enforces their time limits."""

from .._process.services import Services
from .producer import Producer
from .state import Event, Saving, Storing

_WATCH_INTERVAL = 0.75  # between renewals that look for readers; append.lua has it too


class Leases:
    """For the scheduler's thread. A stream that ends between two calls of `keep` costs it nothing."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._renew_at: dict[Producer, float] = {}

    def keep(self, producers: list[Producer], now: float) -> None:
        """To be called many times in each lease."""
        earlier, self._renew_at = self._renew_at, {}
        for producer in producers:
            due = earlier.get(producer)
            if due and due <= now:
                self._renew(producer, now)
            self._renew_at[producer] = due if due and due > now else self._next_renewal(producer, now)

    def _renew(self, producer: Producer, now: float) -> None:
        options, state, failing_since = self._services.options, producer.state, producer.link.failing_since
        idle_timeout = producer.claim.terms.idle_timeout
        producer.job.renew()
        if idle_timeout and not state.end and now >= producer.yielded_at + idle_timeout:
            producer.fail_at_limit(f"its source was silent for idle_timeout, {idle_timeout:g} seconds")
        elif isinstance(state, Saving) and now >= state.since + options.lease:
            producer.handle(Event.SAVE_OVERDUE)
        elif isinstance(state, Storing) and 0 < failing_since < now - options.lease - options.retention:
            producer.give_up()

    def _next_renewal(self, producer: Producer, now: float) -> float:
        options, terms, state = self._services.options, producer.claim.terms, producer.state
        interval = min(options.lease, terms.idle_timeout or options.lease) / 4
        if not terms.has_inbox:  # it learns of a cancel only by asking
            interval = min(interval, options.watchdog_interval)
        if terms.unwatched_timeout:
            interval = min(interval, _WATCH_INTERVAL)
        due = self._services.pacer.next_turn(now, interval, producer.keys.slot)
        if isinstance(state, Saving) and now < state.since + options.lease:
            return min(due, state.since + options.lease)
        return due
