"""`manage.py recover_streams`."""

from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import router

from ..._errors import BackendUnavailable
from ..._rows.sweep import sweep_and_wait
from ...models import swept_models, table_to_sweep


class Command(BaseCommand):
    help = "Recover or save the answers that dead workers have left, and wait for them."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--database", help="where the rows are (default: as your routers say)")

    def handle(self, *args: Any, database: str | None = None, **options: Any) -> None:
        tables = [table_to_sweep(each, database or router.db_for_write(each)) for each in swept_models()]
        try:
            self.stdout.write(f"Recovered or saved: {sweep_and_wait(filter(None, tables))}")
        except BackendUnavailable as error:
            raise CommandError(error) from None
