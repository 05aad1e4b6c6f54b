"""A source's surroundings under Django."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from asgiref.sync import SyncToAsync, async_to_sync
from django.apps import apps
from django.core.exceptions import RequestDataTooBig
from django.core.signals import got_request_exception
from django.db import connections
from django.http import HttpRequest, RawPostDataException, UnreadablePostError
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from .body import KEPT_BYTES
from .django_views import Caller
from .gate import Gate, View, current_view


def capture() -> "_Django | None":
    return _Django() if apps.ready else None


class _Django:
    def __init__(self) -> None:
        # Django keeps these for each thread, so a copy of the context variables does not carry them.
        self._language, self._zone = translation.get_language(), timezone.get_current_timezone()
        self._urlconf, self._prefix = get_urlconf(), get_script_prefix()
        opened: Any = connections.all(initialized_only=True)
        self._tenants = [  # django-tenants keeps the tenant on the connection
            (each.alias, each.tenant, each.include_public_schema)
            for each in opened
            if hasattr(each, "set_tenant")
        ]
        self._caller = Caller()
        self._request = self._caller.request
        if self._request:
            _keep_body(self._request)

    def hold(self, gate: Gate) -> bool:
        return self._caller.hold(gate)

    @contextmanager
    def entered(self) -> Iterator[None]:
        current_view.set(
            View(self._request, over=True)
        )  # so that a source which starts another does not wait
        set_urlconf(self._urlconf)
        set_script_prefix(self._prefix)
        try:
            for alias, tenant, include_public in self._tenants:
                connections[alias].set_tenant(tenant, include_public)  # type: ignore[attr-defined]
            with translation.override(self._language), timezone.override(self._zone):
                yield
        finally:
            connections.close_all()

    def run_on_loop(self, loop: object, work: Any) -> bool:
        """Through asgiref, the ORM's async calls run in this thread, with its connections and tenant."""
        local = SyncToAsync.threadlocal  # where asgiref looks for the loop that it is to use
        local.main_event_loop, local.main_event_loop_pid = loop, os.getpid()
        try:
            async_to_sync(work)()
        finally:
            local.main_event_loop = local.main_event_loop_pid = None
        return True

    def report(self, error: Exception) -> None:
        if self._request:
            got_request_exception.send(sender=None, request=self._request, from_stream=True)


def _keep_body(request: HttpRequest) -> None:
    # It has been read already, or is not to be read.
    with suppress(RawPostDataException, RequestDataTooBig, UnreadablePostError, ValueError, AttributeError):
        if int(request.META.get("CONTENT_LENGTH") or 0) <= KEPT_BYTES:
            request.body  # noqa: B018 (it is cached)
