"""As a script, it is Django's manage.py."""

import os
import sys
from importlib import import_module

import django
import pymysql
from django.conf import settings
from sqlalchemy import make_url

from apps import rows_common as common

pymysql.install_as_MySQLdb()
url = make_url(os.environ["DATABASE_URL"])
database = {
    "ENGINE": f"django.db.backends.{url.get_backend_name().replace('sqlite', 'sqlite3')}",
    **{"NAME": url.database, "USER": url.username, "HOST": url.host, "PORT": url.port},
    "ATOMIC_REQUESTS": True,
}
if os.environ.get("POOL"):
    database["OPTIONS"] = {"pool": {"min_size": 1, "max_size": int(os.environ["POOL"]), "timeout": 10}}
QUEUE = ["django_tasks", "django_tasks_db"] if os.environ.get("DJANGO_TASKS") else []
settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF="apps.rows_django_views",
    INSTALLED_APPS=["resumable_sync", "apps", *QUEUE],
    DATABASES={"default": database},
    DEFAULT_AUTO_FIELD="django.db.models.AutoField",
    MIDDLEWARE=["django.middleware.locale.LocaleMiddleware"],
    RESUMABLE_SYNC=common.OPTIONS,
    STATIC_URL="/static/",
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates"}],
    TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
    LOGGING_CONFIG=None,
)
django.setup()
app, celery = import_module("django.core.wsgi").get_wsgi_application(), common.celery
views = import_module("apps.rows_django_views")

if __name__ == "__main__":
    if sys.argv[1] == "create":
        with django.db.connection.schema_editor() as editor:
            editor.create_model(views.Chat), editor.create_model(views.Message)
    else:
        django.core.management.execute_from_command_line()
