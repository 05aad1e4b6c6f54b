"""The command line: `resumable-sync`, or `python -m resumable_sync`."""

import argparse
import dataclasses
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from ._context import ResumableStreamContext, engine_of
from ._errors import BackendUnavailable, ResumableStreamError, StreamInterrupted, StreamNotFound
from ._process.monitor import logger
from ._redis.operations import StreamInfo

_EXIT_CODES = """exit codes:
  0    success
  1    an unknown id, text that has expired, nothing to cancel, or a followed stream that ended badly
  2    a wrong argument
  3    Redis cannot be reached, or refuses
  4    the output cannot be written
  130  Ctrl-C
  141  the output was closed"""
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_COLOUR = re.compile(r"(\x1b\[[0-9;]*m)")
_ROWS_A_PAGE = 1000
_SAVED = {True: "yes", False: "no", None: None}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if sys.stdout is None:
        return 141
    logger.addHandler(logging.NullHandler())  # silence the log: errors are printed once, below
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        prefix = getattr(
            options, "key_prefix", os.environ.get("RESUMABLE_SYNC_KEY_PREFIX") or "resumable-sync"
        )
        context = ResumableStreamContext(getattr(options, "url", None), key_prefix=prefix)
        code: int = options.run(context, options) or 0
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        # Redirect stdout, or Python's flush at exit would fail again and print an error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 141
        _complain(str(error))
        return 4
    except (ResumableStreamError, ValueError, ImportError) as error:
        _complain(str(error))
        return (
            3
            if isinstance(error, BackendUnavailable)
            else 1
            if isinstance(error, ResumableStreamError)
            else 2
        )


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        # Hide URLs: the message may quote a misplaced one, which can hold a password.
        super().error(_printable(re.sub(r"://\S*", "://...", message)))


def _parser() -> argparse.ArgumentParser:
    common = _Parser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--url", help="Redis's URL (default: REDIS_URL, else KV_URL)")
    common.add_argument("--key-prefix", help="the app's key_prefix (default: resumable-sync)")
    common.add_argument("--json", action="store_true", help="print one JSON object a line")
    parser = _Parser(
        "resumable-sync",
        description="Look at, stop and erase resumable streams.",
        epilog=_EXIT_CODES,
        parents=[common],
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Any, *, takes_id: bool = True) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=run.__doc__, description=run.__doc__, parents=[common])
        added.set_defaults(run=run)
        if takes_id:
            added.add_argument("id", metavar="ID")
        return added

    command("list", _list, takes_id=False).add_argument("prefix", metavar="PREFIX", nargs="?", default="")
    command("show", _show)
    tail = command("tail", _tail)
    tail.add_argument("-n", "--lines", metavar="N", default="10", help="how many lines (default: 10)")
    tail.add_argument("-f", "--follow", action="store_true", help="go on until the stream ends")
    command("cancel", _cancel)
    command("delete", _delete)
    command("check", _check, takes_id=False)
    return parser


def _list(context: ResumableStreamContext, options: argparse.Namespace) -> None:
    """list the streams whose id starts with PREFIX"""
    streams = context.list_streams(options.prefix)
    if "json" in options:
        for info in streams:
            _print_json(dataclasses.asdict(info))
        return
    rows, widths = [["STATE", "AGE", "SIZE", "SAVED", "PRODUCER", "ERROR", "ID"]], [0] * 6
    while rows := rows + [_row(info) for info in islice(streams, _ROWS_A_PAGE)]:
        widths = [max(width, *(len(row[n]) for row in rows)) for n, width in enumerate(widths)]
        for row in rows:
            print(*map(str.ljust, row, widths), row[-1], sep="  ")
        rows = []


def _row(info: StreamInfo) -> list[str]:
    facts = info.state, _age(info.started_at), _size(info.length), _SAVED[info.saved]
    cells = *facts, info.producer, info.error, info.stream_id
    return [_printable(cell or "-") for cell in cells]


def _show(context: ResumableStreamContext, options: argparse.Namespace) -> None:
    """show what is known of a stream"""
    if (info := context.info(options.id)) is None:
        raise StreamNotFound(options.id)
    fields = dataclasses.asdict(info)
    if "json" in options:
        return _print_json(fields)
    for name, value in (fields | {"saved": _SAVED[info.saved]}).items():
        if isinstance(value, datetime):
            value = f"{value.isoformat(' ', 'seconds')} ({_age(value)} ago)"
        print(f"{name:11}", _printable("-" if value is None else str(value)))


def _tail(context: ResumableStreamContext, options: argparse.Namespace) -> None:
    """print a stream's last lines"""
    if options.lines.strip().startswith("+"):  # in tail(1), +N counts from the start
        raise ValueError("-n counts lines from the end, and takes no +")
    snapshot = context.snapshot(options.id, last_lines=options.lines)
    as_json = "json" in options
    if as_json:
        _print_json(dataclasses.asdict(snapshot))
    else:
        _print_text([snapshot.text])
    if not options.follow:
        return
    reader = context.resume_existing_stream(options.id, after=snapshot.cursor)
    if not as_json:
        return _print_text(reader)
    try:
        for chunk in reader:
            _print_json({"text": chunk, "cursor": reader.cursor, "state": "running"})
        _print_json({"text": "", "cursor": reader.cursor, "state": "done"})
    except StreamInterrupted:
        _print_json({"text": "", "cursor": reader.cursor, "state": context.has_existing_stream(options.id)})
        raise


def _cancel(context: ResumableStreamContext, options: argparse.Namespace) -> int:
    """stop a stream, and keep its text"""
    stopped = context.cancel(options.id)
    if not stopped and context.has_existing_stream(options.id) is None:
        raise StreamNotFound(options.id)
    if "json" in options:
        _print_json({"stream_id": options.id, "cancelled": stopped})
    elif stopped:
        print("Cancelled", _printable(options.id))
    else:
        _complain(f"stream {options.id!r} has ended already")
    return 0 if stopped else 1


def _delete(context: ResumableStreamContext, options: argparse.Namespace) -> None:
    """stop a stream, and erase its text and outcome"""
    if context.has_existing_stream(options.id) is None:
        raise StreamNotFound(options.id)
    context.delete(options.id)
    if "json" in options:
        return _print_json({"stream_id": options.id, "deleted": True})
    print("Deleted", _printable(options.id))


def _check(context: ResumableStreamContext, options: argparse.Namespace) -> None:
    """try all that the library needs from Redis"""
    context.check()
    warnings = [
        f"maxmemory-policy is {policy}, so a full Redis can lose streams; use noeviction"
        for policy in sorted(engine_of(context).operations.evicting_policies())
    ]
    if "json" in options:
        return _print_json({"ok": True, "warnings": warnings})
    print("Redis can serve streams.")
    for warning in warnings:
        _complain(f"warning: {warning}")


def _print_text(chunks: Iterable[str]) -> None:
    """A pipe gets the exact text. On a terminal, escape control codes except colours, tabs and line ends."""
    terminal = sys.stdout.isatty()
    try:
        for chunk in chunks:
            if terminal:
                parts = _COLOUR.split(chunk)
                parts[::2] = [_CONTROL.sub(lambda match: _printable(match[0]), part) for part in parts[::2]]
                chunk = "".join(parts)
            print(chunk, end="", flush=True)
    finally:
        if terminal:
            print("\x1b[0m", end="", flush=True)


def _print_json(fields: dict[str, Any]) -> None:
    print(json.dumps(fields, default=datetime.isoformat).replace("\x7f", "\\u007f"), flush=True)


def _complain(message: str) -> None:
    print("resumable-sync:", _printable(message), file=sys.stderr)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _age(moment: datetime | None) -> str:
    if moment is None:
        return "-"
    seconds = max(int((datetime.now(UTC) - moment).total_seconds()), 0)
    for unit, size in {"d": 86400, "h": 3600, "m": 60}.items():
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"


def _size(length: int) -> str:
    return (
        f"{length / 1e6:.1f}M" if length >= 1e6 else f"{length / 1e3:.1f}k" if length >= 1000 else str(length)
    )


if __name__ == "__main__":
    sys.exit(main())
