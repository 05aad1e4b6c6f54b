"""This project's manage.py. With no arguments it migrates and serves: scripts/demo django_chat."""

import os
import sys

from django.core.management import execute_from_command_line as manage

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
if not sys.argv[1:]:
    manage(["app", "migrate", "--verbosity=0"])
    sys.argv += ["runserver", "--noreload", "--insecure", os.environ.get("PORT", "8000")]
manage()
