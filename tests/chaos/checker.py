"""Judges a run from its journal. It knows the texts, and nothing of the library."""

from collections import defaultdict

from .texts import text_of


def judge_transcript(entry):
    chunks = entry["chunks"]
    if not chunks:
        return "silent short end" if entry["ending"] == "clean" else None
    attempt = chunks[0].partition(":")[0]
    expected, fails = text_of(attempt)
    if not attempt.startswith(entry["id"] + "/") or chunks != expected[: len(chunks)]:
        return "wrong text"
    if entry["ending"] == "clean" and (fails or len(chunks) < len(expected)):
        return "silent short end"
    return None


def judge(journal, deleted, losses):
    """`losses` are the times at which Redis lost data, after which an id may rightly start again."""
    problems, starts = [], defaultdict(list)
    for entry in journal:
        if entry["kind"] == "transcript":
            if problem := judge_transcript(entry):
                shown = [chunk[:24] for chunk in entry["chunks"]]
                problems.append(f"{problem}: {entry['id']} ended {entry['ending']} after {shown}")
        elif entry["kind"] != "source":
            problems.append(f"{entry['kind']}: {entry}")
        elif entry["do"] == "start":
            starts[entry["id"]].append(entry["began"])
    for stream_id, times in starts.items():
        excused = stream_id in deleted or any(min(times) - 1 < loss < max(times) + 5 for loss in losses)
        if len(times) > 1 and not excused:
            problems.append(f"two sources: {stream_id}")
    return problems
