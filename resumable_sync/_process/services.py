"""What every part of one context shares in one process."""

from .._options import Options
from .monitor import Monitor
from .pacer import Pacer
from .runtime import Runtime
from .scheduler import Scheduler
from .threads import SharedThreads, UserThreads
from .throttle import Throttle


class Services:
    def __init__(self, runtime: Runtime, options: Options) -> None:
        self.runtime = runtime
        self.options = options
        self.monitor = Monitor(lambda work: self.user_threads.spawn_soon(work))
        self.shared_threads = SharedThreads(runtime, self.monitor)
        self.user_threads: UserThreads = UserThreads(self.shared_threads)
        self.scheduler = Scheduler(self.shared_threads)
        self.throttle = Throttle(self.user_threads, self.scheduler)
        self.pacer = Pacer(self.scheduler, self.user_threads, self.throttle)
