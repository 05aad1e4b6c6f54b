task_always_eager = True
