"""`{% stream row %}`."""

from typing import Any

from django import template
from django.conf import settings
from django.http.request import HttpHeaders
from django.templatetags.static import static
from django.utils.safestring import SafeString, mark_safe

from .._rows import routes

register = template.Library()


@register.simple_tag(takes_context=True)
def stream(context: template.Context, row: Any, **attributes: object) -> SafeString:
    """The row's text so far, in an element that follows the rest. Further arguments become its attributes."""
    token = str(context.get("csrf_token") or "")
    csrf = {"csrf-header": HttpHeaders.parse_header_name(settings.CSRF_HEADER_NAME), "csrf-token": token}
    return mark_safe(
        routes.element(row, static("resumable_sync/element.js"), csrf if token else {}, attributes)
    )
