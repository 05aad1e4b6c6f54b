"""Stands for your login: a visitor is known by a random token in a cookie."""

import secrets

from flask import after_this_request, g, request

PREFIX = "chat_visitor_"


def tokens() -> list[str]:
    """Two first requests at once get a cookie each. Their names differ, so the browser keeps both."""
    if "tokens" not in g:
        g.tokens = [token for name, token in request.cookies.items() if name.startswith(PREFIX)] or [_new()]
    return g.tokens


def _new() -> str:
    token = secrets.token_urlsafe(16)

    @after_this_request
    def remember(response):
        response.set_cookie(PREFIX + secrets.token_hex(4), token, httponly=True, samesite="Lax")
        return response

    return token
