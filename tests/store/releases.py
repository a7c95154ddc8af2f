"""What the writer of a release's database and its readers share."""

import hashlib
import sqlite3
from contextlib import closing
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from tests.support.stack import DONE, bash, call

FOLDER = Path(__file__).with_name("databases")
CENTURY_SECONDS = 100 * 365 * 24 * 3600
# Nothing in a file may expire while it is kept.
VARIABLES = {
    "WORKCELL_SECRET_KEY": "key-of-the-kept-databases",
    "WORKCELL_ANSWER_TIMEOUT_SECONDS": CENTURY_SECONDS,
    "WORKCELL_MODEL_CACHE_SECONDS": CENTURY_SECONDS,
    "WORKCELL_MEMORY_FADE_DAYS": 36500,
}
SECRET = "a-secret-of-the-task"
SPACE, PROPOSAL = "project", "proposal-7"
WAITING_GOAL = "Wait for the caller."
WAITING_TURNS = [bash("echo before >>log"), call("ask"), bash("cat log /tmp/set-up"), DONE]


def row_counts(path):
    with closing(sqlite3.connect(path)) as database:
        listing = (
            "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE '%\\_fts%' "
        )
        names = [name for (name,) in database.execute(listing + "ESCAPE '\\'")]
        return {n: database.execute(f"SELECT count(*) FROM {n}").fetchone()[0] for n in names}


async def as_callers_see_it(stack, artifact_ids):
    seen = {"tasks": {}}
    for listed in (await stack.rpc("ListTasks")).tasks:
        task, watcher = (await stack.rpc("GetTask", task_id=listed.id)).task, stack.watch(listed.id)
        await watcher.until("finished" if task.HasField("result") else "input_needed")
        watcher.stream.cancel()
        task.last_sequence = watcher.sequence  # a resumed task at once finds its sandbox gone
        events = [MessageToDict(event) for event in watcher.events]
        seen["tasks"][task.labels["name"]] = {"task": MessageToDict(task), "events": events}
    return seen | {
        "artifacts": {a: hashlib.sha256(await stack.artifact(a)).hexdigest() for a in artifact_ids},
        "notes": MessageToDict(await stack.rpc("ListNotes", proposal_id=PROPOSAL)),
        "memory": MessageToDict(await stack.rpc("ListMemoryEntries", memory=SPACE)),
    }
