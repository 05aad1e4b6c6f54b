"""Judges a run from its journal. It knows the texts, and nothing of the library."""

import re
from collections import defaultdict

from .texts import recovered_text, text_of


def pieces(entry):
    """A transcript as (attempt, text) pairs: an attempt that appends follows what was stored of another."""
    parts = re.split(rf"({re.escape(entry['id'])}/\d+)(?=:00:)", "".join(entry["chunks"]))
    stray = [("", parts[0])] if parts[0] else []
    return stray + [(name, name + rest) for name, rest in zip(parts[1::2], parts[2::2], strict=True)]


def judge_transcript(entry, appenders=()):
    found = pieces(entry)
    if not found:
        return "silent short end" if entry["ending"] == "clean" else None
    for n, (attempt, text) in enumerate(found):
        expected, fails = text_of(attempt)
        if not attempt or not "".join(expected).startswith(text) or (n and attempt not in appenders):
            return "wrong text"
    if len(found) == 1 and entry["chunks"] != expected[: len(entry["chunks"])]:
        return "wrong text"
    if entry["ending"] == "clean" and (fails or text != "".join(expected)):
        return "silent short end"
    return None


def judge_on_end(by_kind):
    saved, survivors = defaultdict(list), {entry["pid"] for entry in by_kind["exit"]}
    for entry in by_kind["saved"]:
        saved[entry["attempt"]].append(entry)
        ending = "clean" if entry["state"] == "done" else entry["state"]
        if problem := judge_transcript({**entry, "ending": ending}):
            yield f"on_end got a {problem}: {entry['attempt']}"
    saving = {
        entry["attempt"]: entry
        for entry in by_kind["source"]
        if entry["saves"] and entry["do"] in ("start", "create")
    }
    for attempt, entry in saving.items():
        if len(saved[attempt]) > 1 or (not saved[attempt] and entry["pid"] in survivors):
            yield f"on_end was called {len(saved[attempt])} times: {attempt}"
    for entry in by_kind["stored"]:
        found = pieces(entry)
        if found and (attempt := found[-1][0]) in saving and entry["saved"] is not False:
            returned = [
                (each["state"], "".join(each["chunks"])) for each in saved[attempt] if not each["fails"]
            ]
            if not entry["saved"] or (entry["state"], *entry["chunks"]) not in returned:
                yield f"not saved, and does not say so: {attempt}"
    for entry in by_kind["transcript"]:
        found = pieces(entry)
        if entry["ending"] == "clean" and len(found) == 1 and found[0][0] in saving:
            for ending in saved[found[0][0]]:
                # A process that is paused in `on_end` holds readers only for a lease, however late they came.
                too_soon = entry["ended"] < ending["ended"] < min(entry["began"], ending["began"]) + 1
                if ending["state"] != "done":
                    yield f"a clean end, though on_end was told {ending['state']}: {ending['attempt']}"
                elif too_soon:
                    yield f"a clean end came before on_end returned: {ending['attempt']}"


def judge_recoveries(by_kind, losses):
    streams = defaultdict(lambda: defaultdict(list))
    for kind in ("attempt", "attempt saved", "followed", "stopped", "stored"):
        for entry in by_kind[kind]:
            if entry["id"].startswith("r"):
                streams[entry["id"]][kind].append(entry)
    for stream_id, of in streams.items():
        texts = {
            each["variant"]: "".join(recovered_text(stream_id, each["variant"])) for each in of["attempt"]
        }
        stored = [{**each, "text": each["chunks"][0]} for each in of["stored"]]
        for entry in [*of["followed"], *of["attempt saved"], *stored]:
            if entry["text"] and not any(text.startswith(entry["text"]) for text in texts.values()):
                yield f"two attempts' texts are joined: {entry}"
            elif entry["state"] == "done" and entry["text"] not in texts.values():
                yield f"a recovered text is done and short: {entry}"
        # The rest rests on what Redis remembers.
        times = [each["began"] for each in of["attempt"]] + [each["ended"] for each in of["stopped"]]
        if not of["attempt"] or any(min(times) - 1 < loss < max(times) + 5 for loss in losses):
            continue
        numbers = [each["number"] for each in of["attempt"]]
        if len(set(numbers)) < len(numbers) or max(numbers) > 1 + 3 + 20:
            yield f"attempts are repeated or past the caps: {stream_id} {numbers}"
        for stop in of["stopped"]:
            if [each["state"] for each in stored] not in ([], ["cancelled"] * (stop["do"] == "cancel")):
                yield f"it came back after a {stop['do']}: {stream_id}"
        for final in stored:
            last = max(of["attempt"], key=lambda each: each["number"])
            if final["state"] == "done" and final["text"] != texts[last["variant"]]:
                yield f"a done text is not its last attempt's: {stream_id}"
            highest = max((each["number"] for each in of["attempt saved"]), default=0)
            told = [
                (each["state"], each["text"]) for each in of["attempt saved"] if each["number"] == highest
            ]
            if final["saved"] and (final["state"], final["text"]) not in told:
                yield f"the highest attempt's on_end lacks the final text: {stream_id}"


def judge(journal, deleted, losses):
    """`losses` are the times at which Redis lost data, after which an id may rightly start again."""
    by_kind, starts, whole_texts = defaultdict(list), defaultdict(list), defaultdict(set)
    for entry in journal:
        by_kind[entry["kind"]].append(entry)
    problems = [f"{entry['kind']}: {entry}" for entry in by_kind["crash"] + by_kind["hang"]]
    appenders = {entry["attempt"] for entry in by_kind["source"] if entry["do"] == "append"}
    for entry in by_kind["transcript"]:
        if problem := judge_transcript(entry, appenders):
            shown = [chunk[:24] for chunk in entry["chunks"]]
            problems.append(f"{problem}: {entry['id']} ended {entry['ending']} after {shown}")
        elif entry["ending"] == "clean":
            whole_texts[pieces(entry)[-1][0]].add("".join(entry["chunks"]))
    # Whoever read one attempt to a clean end must have got the same kept text before it.
    problems += [f"a splice: {attempt}" for attempt, texts in whole_texts.items() if len(texts) > 1]
    for entry in by_kind["source"]:
        if entry["do"] == "start":
            starts[entry["id"]].append(entry["began"])
    for stream_id, times in starts.items():
        excused = stream_id in deleted or any(min(times) - 1 < loss < max(times) + 5 for loss in losses)
        if len(times) > 1 and not excused:
            problems.append(f"two sources: {stream_id}")
    return [*problems, *judge_on_end(by_kind), *judge_recoveries(by_kind, losses)]
