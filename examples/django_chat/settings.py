import os
import secrets
from pathlib import Path

INSTANCE = Path(os.environ.get("INSTANCE_PATH") or Path(__file__).with_name("instance"))
INSTANCE.mkdir(exist_ok=True)
if not (key := INSTANCE / "secret_key").exists():  # kept, so that a restart does not lose a visitor's chats
    key.write_text(secrets.token_hex())

SECRET_KEY = key.read_text()
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "chat.urls"
INSTALLED_APPS = ["django.contrib.staticfiles", "resumable_sync", "chat"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": INSTANCE / "chat.sqlite3",
        "OPTIONS": {"transaction_mode": "IMMEDIATE"},
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
SESSION_COOKIE_NAME = "django_chat"
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
STATIC_URL = "static/"
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
RESUMABLE_SYNC = {"URL": os.environ.get("REDIS_URL") or "memory://"}  # memory:// suits one process only
