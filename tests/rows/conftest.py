from support.rows import mariadb, postgres, sqlite  # noqa: F401 (fixtures)
