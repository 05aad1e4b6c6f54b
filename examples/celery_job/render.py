"""Stands for a real build tool: it has colours and a progress line, and fails once halfway."""

import sys
import time

pages, attempt = map(int, sys.argv[1:])
for page in range(1, pages + 1):
    for percent in (0, 50):
        print(f"\rPage {page} of {pages}: {percent}%", end="", flush=True)
        time.sleep(0.05)
    print(f"\rPage {page} of {pages}: \x1b[32mrendered\x1b[0m", flush=True)
    if attempt == 1 and page == pages // 4:
        sys.exit("\x1b[31mThe font server did not answer.\x1b[0m")
