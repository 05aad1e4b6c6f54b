"""Django's tests, commands and first requests, each in a process of its own."""

import pytest
from support.servers import postgres

SET_UP = """
    import django
    from django.conf import settings
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:", "ATOMIC_REQUESTS": True}
    settings.configure(
        SECRET_KEY="test",
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF="__main__",
        DATABASES={"default": database},
    )
    django.setup()
    from django.core.cache import caches
    from django.db import transaction
    from django.http import HttpResponse
    from django.test import Client, RequestFactory, TestCase
    from django.urls import path

    def view(request, name):
        context.start(name, lambda: ran.set() or ["a"])
        transaction.set_rollback(name == "rollback")
        return HttpResponse(status=403 if name == "refused" else 200)

    urlpatterns, ran = [path("<name>", view)], threading.Event()
"""


def test_under_a_test_case_a_rollback_is_seen_and_a_direct_call_starts_at_once(child):
    code = f"""{SET_UP}
    class Test(TestCase):
        def runTest(self):
            self.client.post("/rollback")
            say([context.has_existing_stream("rollback"), ran.is_set()])
            view(RequestFactory().post("/"), "direct")
            say(ran.wait(5))
            ran.clear()
            self.client.post("/commit")
            say(ran.wait(5))

    import unittest
    context = connect()
    unittest.TextTestRunner().run(unittest.TestSuite([Test()]))
    """
    script = child(code)
    assert [script.hear() for _ in range(3)] == [[None, False], True, True]


@pytest.mark.parametrize("rolls_back", [False, True])
def test_outside_a_request_a_source_waits_for_the_transaction(child, rolls_back):
    code = f"""{SET_UP}
    context, order = connect(), []
    with transaction.atomic():
        transaction.on_commit(lambda: order.append("commit"))
        context.start("s", lambda: order.append("source") or ["a"])
        context.info("s")  # a round trip, in which a source that did not wait would run
        transaction.set_rollback({rolls_back})
    context.close()
    say(order)
    """
    assert child(code).hear() == ([] if rolls_back else ["commit", "source"])


def test_a_first_request_that_makes_the_context_still_waits_for_its_view(child):
    code = f"""{SET_UP}
    del urlpatterns
    def __getattr__(name):  # as when the URLconf is imported
        global context
        if name != "urlpatterns":
            raise AttributeError(name)
        context = globals().get("context") or connect()
        return [path("<name>", view)]

    say([Client().post("/refused").status_code, context.has_existing_stream("refused"), ran.is_set()])
    """
    assert child(code).hear() == [403, None, False]


def test_a_source_has_cache_clients_of_its_own(child):
    code = f"""{SET_UP}
    callers = caches["default"]
    [shared] = connect().resumable_stream("s", lambda: [str(caches["default"] is callers)])
    say([shared, caches["default"] is callers])
    """
    assert child(code).hear() == ["False", True]


def test_a_transaction_that_is_tried_again_can_start_its_id_at_once(child):
    code = f"""{SET_UP}
    context = connect()
    for name in map(str, range(20)):
        for text in ("rolled back", "committed"):
            with transaction.atomic():
                context.start(name, [text])
                transaction.set_rollback(text == "rolled back")
    say(list({{text for n in range(20) for text in context.resume_existing_stream(str(n))}}))
    """
    assert child(code).hear() == ["committed"]


@pytest.fixture(scope="module")
def with_a_job():
    with postgres() as port:
        where = {"NAME": "postgres", "USER": "postgres", "HOST": "127.0.0.1", "PORT": port}
        set_up = SET_UP.replace('sqlite3", "NAME": ":memory:"', f'postgresql", **{where}')
        yield f"""{set_up}
    from django.db import connection
    def sql(statement, *values):
        with connection.cursor() as cursor:
            cursor.execute(statement, values)
            return cursor.fetchall() if cursor.description else None

    def save(ending):
        sql("update jobs set state = %s", str(ending.state))

    context = connect(lease=600)
    sql("drop table if exists jobs; create table jobs (state text)")
    """


@pytest.mark.parametrize("how", ["locked", "inserted", "rolled back", "raises"])
def test_run_in_a_transaction_saves_once_that_has_ended(child, with_a_job, how):
    write = (
        "insert into jobs values ('running')" if how == "inserted" else "update jobs set state = 'running'"
    )
    code = f"""{with_a_job}
    if {how != "inserted"}:
        sql("insert into jobs values ('new')")
    with transaction.atomic():
        sql({write!r})
        try:
            context.run("s", lambda: 1 / 0 if {how == "raises"} else ["a"], on_end=save)
        except ZeroDivisionError:
            pass
        transaction.set_rollback({how == "rolled back"})
    if {how == "rolled back"}:
        context.close()
    say([sql("select state from jobs"), context.info("s").saved])
    """
    assert child(code).hear() == [[["failed" if how == "raises" else "done"]], True]


def test_a_cancel_under_a_lock_that_on_end_needs_ends_its_wait_after_the_commit(child, with_a_job):
    code = f"""{with_a_job}
    sql("insert into jobs values ('running')")
    context.start("s", iter(lambda: time.sleep(0.01) or "a", None), on_end=save)
    with transaction.atomic():
        sql("select * from jobs for update")
        context.cancel("s", wait=True)
    say(sql("select state from jobs"))
    """
    assert child(code).hear() == [["cancelled"]]


def test_a_response_writes_the_session_back_only_if_that_has_changed(child):
    code = f"""{SET_UP}
    from resumable_sync.django import stream_response
    settings.MIDDLEWARE = ["django.contrib.sessions.middleware.SessionMiddleware"]
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
    settings.SESSION_SAVE_EVERY_REQUEST = True

    def view(request, name):
        request.session.set_expiry(600)
        if name in ("login", "changing"):
            request.session["user"] = name
        return HttpResponse() if name in ("login", "page") else stream_response(request, "s", ["a"])

    urlpatterns, client = [path("<name>", view)], Client()
    settings.RESUMABLE_SYNC = {{"KEY_PREFIX": os.environ["PREFIX"]}}
    say(["sessionid" in client.get(f"/{{name}}").cookies for name in ("login", "follow", "changing", "page")])
    """
    assert child(code).hear() == [True, False, True, True]


def test_a_response_does_not_bring_back_a_session_that_was_deleted_meanwhile(child):
    code = f"""{SET_UP}
    from resumable_sync.django import stream_response
    settings.MIDDLEWARE = ["django.contrib.sessions.middleware.SessionMiddleware"]
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.cache"

    def view(request, name):
        request.session["user"] = "one"
        if name == "follow":
            request.session.delete()  # as a logout in another request does
        return stream_response(request, "s", ["a"])

    urlpatterns, client = [path("<name>", view)], Client()
    settings.RESUMABLE_SYNC = {{"KEY_PREFIX": os.environ["PREFIX"]}}
    replies = [client.get(f"/{{name}}") for name in ("login", "follow")]
    say([[reply.status_code, "sessionid" in reply.cookies] for reply in replies])
    """
    assert child(code).hear() == [[200, True], [200, False]]
