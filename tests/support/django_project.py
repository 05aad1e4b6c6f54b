"""A Django project in a process of its own."""

import textwrap

from sqlalchemy import make_url

PLAIN = """
    class Message(StreamedModel):
        question = models.TextField(default="a b")

        def stream_source(self):
            return self.question.split()
"""
ROUTES = 'urlpatterns = [path("streams/", stream_urls(Message, lambda request: Message.objects))]'


def django_project(
    child, tmp_path, models, code, *, first="", urls=ROUTES, migrate=True, url=None, **settings
):
    url = make_url(url or f"sqlite:///{tmp_path}/db")
    engine = f"django.db.backends.{url.get_backend_name().replace('sqlite', 'sqlite3')}"
    database = {
        "ENGINE": engine,
        "NAME": url.database,
        "USER": url.username,
        "HOST": url.host,
        "PORT": url.port,
    }
    contrib = [f"django.contrib.{name}" for name in ("auth", "contenttypes", "sessions")]
    settings = {
        "INSTALLED_APPS": ["resumable_sync", "chat", *contrib, *settings.pop("apps", [])],
        "DATABASES": {"default": database, **settings.pop("databases", {})},
        "DEFAULT_AUTO_FIELD": "django.db.models.AutoField",
        "TEMPLATES": [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}],
        "MIDDLEWARE": [
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ],
        **{
            "ROOT_URLCONF": "chat.urls",
            "SECRET_KEY": "test",
            "ALLOWED_HOSTS": ["*"],
            "STATIC_URL": "/static/",
        },
        **settings,
    }
    (folder := tmp_path / "chat").mkdir(exist_ok=True)
    files = {
        "__init__.py": "",
        "models.py": "import uuid\nfrom django.db import models\nfrom resumable_sync.models import *\n"
        + f"tokens = str.split\n{textwrap.dedent(models)}",
        "urls.py": "from django.urls import *\nfrom resumable_sync.django import *\n"
        + f"from .models import *\n{textwrap.dedent(urls)}",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    set_up = f"""
        sys.dont_write_bytecode = True
        import django, pymysql, pytest
        from django.conf import settings
        pymysql.install_as_MySQLdb()
        options = {{"KEY_PREFIX": os.environ["PREFIX"], "LEASE": 2}}
        settings.configure(**{settings}, RESUMABLE_SYNC=options)
        django.setup()
        from django.core.management import call_command
        from django.db import connection, transaction
        from django.test import Client
        from chat.models import *
        from resumable_sync.django import get_context
        if {migrate}:
            call_command("makemigrations", "chat", interactive=False, verbosity=0)
            call_command("migrate", verbosity=0)

        def finish(row):
            list(get_context().resume_existing_stream(row.stream_id))
            row.refresh_from_db(using="default")
            return [row.stream_state, row.stream_text]
    """
    return child(first + textwrap.dedent(set_up) + textwrap.dedent(code), cwd=tmp_path).hear(90)
