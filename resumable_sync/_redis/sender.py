"""One connection and its thread. Jobs that wait at the same time share a round trip, and often a script."""

import time
from collections import deque
from typing import Any, Protocol

from .._process.services import Services
from .._process.threads import Worker
from .scripts import CLAIM, Command, Connection, Job, Route, Runs, Script, Unavailable
from .topology import Address

_ROUND_BYTES = 2**20
_ROUND_RUN_BYTES = 256  # added to each run's text, for its keys and arguments
_ROUND_READS = 256  # since their replies are large
# With a nearby Redis, send 16 claims or reads a round, so that Redis and their callers work at the same time.
# When many are waiting, send them all at once, or the last would wait for many rounds.
_NEAR = 0.01  # for a round trip
_NEAR_ROUND_CALLS = 16
_CROWD_OF_CALLS = 128
_COMMAND_BYTES = 480_000
_COMMAND_RUN_BYTES = _COMMAND_BYTES // 256  # a script blocks Redis, so it gets at most 256 runs
_TICK = 0.25
_LINGER = 5

# Prepared jobs that can share a script, each with its runs.
_Groups = dict[tuple[Script, int, Route], tuple[deque[Job], deque[Runs]]]


class Router(Protocol):
    """What a sender needs of the client that made it, where these are explained."""

    generation: int
    by_slot: bool
    must_poll: bool
    first_args: list[bytes]

    def poll_topology(self, now: float) -> None: ...
    def accept(self, command: Command, reply: list[Any], address: Address) -> list[Any] | Unavailable: ...
    def handle_refusal(self, job: Job, runs: Runs, error: Unavailable, origin: Address) -> None: ...
    def note_failure(self, address: Address, error: Unavailable) -> None: ...
    def note_broken_connection(self, *, of_sender: bool = False) -> None: ...
    def note_idle(self, address: Address) -> None: ...


class Sender:
    """Any thread may call `submit` and `close`. The rest is its own thread's."""

    def __init__(self, services: Services, client: Router, address: Address, connection: Connection) -> None:
        self._urgent: deque[Job] = deque()
        self._ordinary: deque[Job] = deque()
        self._client = client
        self._address = address
        self._connection = connection
        self._generation = client.generation
        self._busy_at = 0.0
        self._near, self._closing = True, False
        self._worker = Worker(services.shared_threads, "sender", self._step)

    def submit(self, job: Job, urgent: bool) -> None:
        (self._urgent if urgent else self._ordinary).append(job)
        self._worker.wake(or_work_here=True)

    def close(self) -> None:
        self._closing = True
        self._worker.wake(or_work_here=True)

    def _step(self) -> float | None:
        client, now = self._client, time.monotonic()
        client.poll_topology(now)
        if self._generation != client.generation:
            self._generation = client.generation
            self._connection.close()
        if self._urgent or self._ordinary:
            self._busy_at = now
            self._send_round()
            self._near = time.monotonic() < now + _NEAR
            return 0
        if now < self._busy_at + _LINGER and not self._closing:
            return now + _TICK if client.must_poll else self._busy_at + _LINGER
        if self._closing or client.must_poll:  # while idle, nothing asks Sentinel for the master
            self._connection.close()
        self._closing = False
        client.note_idle(self._address)
        return None

    def _send_round(self) -> None:
        groups: _Groups = {}
        failure = None
        try:
            self._take(groups)
            if groups:
                self._exchange(groups)
        except Unavailable as error:
            failure = error
            # Fail the queued jobs too, or each later round would wait for its own timeout.
            self._take(groups, everything=True)
            self._client.note_failure(self._address, error)
        finally:  # also after an exception of our own, no job may be left waiting
            for jobs, _ in groups.values():
                for job in jobs:
                    job.fail(failure or Unavailable("the sender failed"))

    def _take(self, groups: _Groups, *, everything: bool = False) -> None:
        by_slot = self._client.by_slot
        in_parts = self._near and len(self._urgent) < _CROWD_OF_CALLS
        for queue in (self._urgent, self._ordinary):
            room = _ROUND_BYTES  # for each, so that a crowd of claims cannot starve text
            calls = _NEAR_ROUND_CALLS if in_parts else _ROUND_READS
            while queue and (everything or (room > 0 and calls)):
                job = queue.popleft()
                if runs := job.prepare():
                    kind = job.script, job.keys.slot if by_slot else 0, job.route
                    group = groups.get(kind) or groups.setdefault(kind, (deque(), deque()))
                    group[0].append(job)
                    group[1].append(runs)
                    if job.script.bulky or (in_parts and job.script is CLAIM):
                        calls -= 1
                    for run in runs:
                        room -= len(run[-1]) + _ROUND_RUN_BYTES

    def _exchange(self, groups: _Groups) -> None:
        """Takes each job out of its group once it has its answers."""
        client, address = self._client, self._address
        commands = self._pack(groups)
        try:
            replies = self._connection.execute(commands)
        except Unavailable:  # an idle connection may have died unseen, and every script is safe to repeat
            client.note_broken_connection(of_sender=True)
            replies = self._connection.execute(commands)
        answers: list[Any] = []  # one for each run
        refused = False
        for command, reply in zip(commands, replies, strict=True):
            if not isinstance(reply, Unavailable):
                reply = client.accept(command, reply, address)
            refused |= isinstance(reply, Unavailable)
            answers += reply if type(reply) is list and command.script.shared else [reply] * command.size
        end = 0
        for jobs, all_runs in groups.values():
            for runs in all_runs:
                own = answers[end : (end := end + len(runs))]
                if refused and (errors := [each for each in own if isinstance(each, Unavailable)]):
                    client.handle_refusal(jobs[0], runs, errors[-1], address)
                else:
                    jobs[0].receive(own)
                jobs.popleft()

    def _pack(self, groups: _Groups) -> list[Command]:
        """As few commands as size and slots allow."""
        commands = []
        for (script, _, route), (jobs, all_runs) in groups.items():
            room = 0
            for job, runs in zip(jobs, all_runs, strict=True):
                sentinel, log = job.keys.sentinel, job.keys.log
                for run in runs:
                    size = len(run[-1]) + 2 * len(log) + _COMMAND_RUN_BYTES
                    if size > room:
                        commands.append(command := Command(script, [], self._client.first_args[:], route))
                        room = _COMMAND_BYTES if script.shared else 0
                    room -= size
                    command.keys.extend((sentinel, log))
                    command.args.extend(run)
        return commands
