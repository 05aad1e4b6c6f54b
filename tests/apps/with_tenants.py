"""A django-tenants project, which is also its own app. Importing it makes its tables."""

import os

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, models
from django.http import HttpResponse
from django.urls import path

from resumable_sync import ResumableStreamContext
from resumable_sync.django import stream_response

APPS = ["django_tenants", "django.contrib.contenttypes", "apps"]
DATABASE = {"NAME": "postgres", "USER": "postgres", "HOST": "127.0.0.1", "PORT": os.environ["POSTGRES_PORT"]}
settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=APPS,
    SHARED_APPS=APPS,
    TENANT_APPS=["django.contrib.contenttypes"],
    TENANT_MODEL="apps.Customer",
    TENANT_DOMAIN_MODEL="apps.Domain",
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
    MIDDLEWARE=["django_tenants.middleware.main.TenantMainMiddleware"],
    DATABASES={"default": {"ENGINE": "django_tenants.postgresql_backend", **DATABASE}},
)
django.setup()
context = ResumableStreamContext()


def set_up():
    from django_tenants.models import DomainMixin, TenantMixin

    class Customer(TenantMixin):
        id = models.AutoField(primary_key=True)
        auto_create_schema = False

    class Domain(DomainMixin):
        id = models.AutoField(primary_key=True)

    if "apps_customer" not in connection.introspection.table_names():
        with connection.schema_editor() as editor:
            editor.create_model(Customer), editor.create_model(Domain)
        for name in ("one", "two"):
            connection.cursor().execute(f"create schema {name}")
            Domain.objects.create(domain=f"{name}.test", tenant=Customer.objects.create(schema_name=name))
    connection.close()


def schema():
    with connection.cursor() as cursor:
        cursor.execute("select current_schema()")
        return cursor.fetchone()


async def async_schema():
    yield (await sync_to_async(schema)())[0]


set_up()
urlpatterns = [
    path("response/<name>", lambda request, name: stream_response(request, name, schema, format="raw")),
    path("async/<name>", lambda request, name: stream_response(request, name, async_schema, format="raw")),
    path("context/<name>", lambda request, name: HttpResponse(context.resumable_stream(name, schema))),
]
app = get_wsgi_application()
