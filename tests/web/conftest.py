import importlib.util

if importlib.util.find_spec("playwright"):  # which the runs on other versions leave out
    from support.browser import browser, page  # noqa: F401 (fixtures)
