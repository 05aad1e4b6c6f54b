"""One connection and its thread. Jobs that wait at the same time share a round trip, and often a script."""

import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._services import Services, Worker
from .scripts import Command, Connection, Job, Script, Unavailable
from .topology import Address

if TYPE_CHECKING:
    from .client import Client

_ROUND_BYTES = 2**20
_COMMAND_BYTES = 480_000
_COMMAND_STREAMS = 256  # a script blocks Redis while it runs
_ROUND_READS = 256
_TICK = 0.25
_LINGER = 5


class Attempt:
    """A job that has been prepared. It is sent again as it is after a redirect or a broken connection."""

    __slots__ = ("answers", "asking", "error", "job", "runs", "tries")

    def __init__(self, job: Job, runs: Sequence[tuple[bytes, ...]]) -> None:
        self.job = job
        self.runs = runs
        self.answers: list[Any] = []
        self.error: Unavailable | None = None
        self.asking = False
        self.tries = 0


class Sender:
    """Any thread may add to the queues and call `wake` or `close`. The rest is its own thread's."""

    def __init__(
        self, services: Services, client: "Client", address: Address, connection: Connection
    ) -> None:
        self.urgent: deque[Job | Attempt] = deque()
        self.ordinary: deque[Job | Attempt] = deque()
        self._client = client
        self._address = address
        self._connection = connection
        self._generation = client.generation
        self._busy_at = 0.0
        self._closing = False
        self._worker = Worker(services, "sender", self._step)

    def wake(self) -> None:
        self._worker.wake(or_work_here=True)

    def close(self) -> None:
        self._closing = True
        self.wake()

    def _step(self) -> float | None:
        client, now = self._client, time.monotonic()
        client.poll_topology(now)
        if self._generation != client.generation:
            self._generation = client.generation
            self._connection.close()
        if self.urgent or self.ordinary:
            self._busy_at = now
            self._send_round()
            return 0
        if now < self._busy_at + _LINGER and not self._closing:
            return now + _TICK if client.must_poll else self._busy_at + _LINGER
        if self._closing or client.must_poll:  # nobody would notice that the master has changed
            self._connection.close()
        self._closing = False
        client.note_idle(self._address)
        return None

    def _send_round(self) -> None:
        attempts: deque[Attempt] = deque()
        try:
            self._take(attempts)
            if attempts:
                self._exchange(attempts)
            while attempts:
                attempt = attempts[0]
                if attempt.error:
                    self._client.handle_refusal(attempt, attempt.error, self._address)
                else:
                    attempt.job.receive(attempt.answers)
                attempts.popleft()
        except Unavailable as error:
            # Whoever queued meanwhile shares the verdict, or a crowd would wait out a timeout each.
            for queue in (self.urgent, self.ordinary):
                queued = [self._prepared(queue.popleft()) for _ in range(len(queue))]
                attempts += [attempt for attempt in queued if attempt.runs]  # the rest are not ours to fail
            self._client.note_failure(self._address, error)
            while attempts:
                attempts.popleft().job.fail(error)
        finally:  # after an exception of our own, no job may be left waiting
            for attempt in attempts:
                attempt.job.fail(Unavailable("the sender failed"))

    @staticmethod
    def _prepared(item: Job | Attempt) -> Attempt:
        return item if isinstance(item, Attempt) else Attempt(item, item.prepare())

    def _take(self, attempts: deque[Attempt]) -> None:
        room = _ROUND_BYTES
        for queue in (self.urgent, self.ordinary):
            while queue and room > 0:
                attempt = self._prepared(queue.popleft())
                if attempt.runs:
                    attempts.append(attempt)
                    room -= _ROUND_BYTES // _ROUND_READS if attempt.job.script.bulky else 256
                    for run in attempt.runs:
                        room -= len(run[-1])

    def _exchange(self, attempts: deque[Attempt]) -> None:
        packed = self._pack(attempts)
        commands = [command for command, _ in packed]
        try:
            replies = self._connection.execute(commands)
        except Unavailable:  # an idle connection may have died unseen, and every script is safe to repeat
            self._client.note_broken_connection(of_sender=True)
            replies = self._connection.execute(commands)
        for (command, owners), reply in zip(packed, replies, strict=True):
            if not isinstance(reply, Unavailable):
                reply = self._client.accept(
                    command, reply, self._address, retried=any(each.tries for each in owners)
                )
            if isinstance(reply, Unavailable):
                for attempt in owners:
                    attempt.error = reply
            elif command.script.shared:
                for attempt, answer in zip(owners, reply, strict=True):
                    attempt.answers.append(answer)
            else:
                owners[0].answers.append(reply)

    def _pack(self, attempts: deque[Attempt]) -> list[tuple[Command, list[Attempt]]]:
        """As few commands as size and slots allow, each with the attempt for each of its runs."""
        packed: list[tuple[Command, list[Attempt]]] = []
        by_slot, first_args = self._client.by_slot, self._client.first_args
        unfilled: dict[tuple[Script, int, bool], tuple[Command, list[Attempt], list[int]]] = {}
        for attempt in attempts:
            script, keys = attempt.job.script, attempt.job.keys
            group = script, keys.slot if by_slot else 0, attempt.asking
            for run in attempt.runs:
                size = len(run[-1]) + 2 * len(keys.log) + _COMMAND_BYTES // _COMMAND_STREAMS
                entry = unfilled.get(group)
                if not entry or size > entry[2][0] or not script.shared:
                    entry = unfilled[group] = (
                        Command(script, first_args[:], attempt.asking),
                        [],
                        [_COMMAND_BYTES],
                    )
                    packed.append(entry[:2])
                command, owners, room = entry
                room[0] -= size
                command.keys += keys.sentinel, keys.log
                command.args += run
                owners.append(attempt)
        return packed
