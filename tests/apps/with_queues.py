"""One job, for RQ, Django's tasks and a management command. As a script, it is Django's manage.py."""

import os
import sys
from functools import partial

import django
from django.conf import settings
from django.core.management import BaseCommand, call_command, execute_from_command_line

from apps import steered
from resumable_sync import ResumableStreamContext

if not settings.configured:
    settings.configure(
        INSTALLED_APPS=["django_tasks", "django_tasks_db"],
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["DATABASE"]}},
        TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
        USE_TZ=True,
    )
    django.setup()
context = ResumableStreamContext(lease=2)


def job(name, will_retry):
    source = partial(steered.source, name, pid=lambda: str(os.getpid()))
    steered.note(name, f"returned {context.run(name, source, append=True, will_retry=will_retry)}")


def starts(name):
    context.start(name, ["a"])


def django_job(name, will_retry):
    job(name, will_retry)


class Command(BaseCommand):
    def handle(self, *args, **options):
        job(sys.argv[2], sys.argv[3] == "True")


if __name__ == "__main__":
    if sys.argv[1] == "job":
        call_command(Command())
    elif sys.argv[1] == "enqueue":
        from apps.with_queues import django_job as task

        task.enqueue(sys.argv[2], sys.argv[3] == "True")
    else:
        execute_from_command_line()
else:
    from django_tasks import task

    django_job = task(django_job)
