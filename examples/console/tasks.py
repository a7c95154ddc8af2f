"""The demo's tasks, each with the turns that the scripted model plays for it."""

from dataclasses import dataclass, field
from typing import Any

Turn = dict[str, Any]


@dataclass
class Example:
    tenant: str
    goal: str
    turns: list[Turn]
    fields: dict[str, Any] = field(default_factory=dict)
    """The rest of its request."""
    until: str = "finished"
    """The kind of event at which the demo leaves it."""
    scripts: dict[str, list[Turn]] = field(default_factory=dict)
    """For its sub-agents and branches, by their goal or plan."""
    cancel: bool = False


def say(text: str, *calls: Turn) -> Turn:
    return {"text": text, "tool_calls": list(calls)}


def tool(name: str, **arguments: Any) -> Turn:
    return {"name": name, "arguments": arguments}


def bash(command: str) -> Turn:
    return tool("bash", command=command)


def read(path: str) -> Turn:
    return tool("read_file", path=path)


def edit(path: str, old: str, new: str) -> Turn:
    return tool("edit_file", path=path, old_string=old, new_string=new)


def plan(done: int) -> Turn:
    texts = [
        "Reproduce the failures",
        "Round tax once, half up",
        "Cover refunds, and run the tests",
    ]
    states = ["done"] * done + ["in_progress", "pending", "pending"]
    steps = [{"id": n + 1, "text": text, "state": states[n]} for n, text in enumerate(texts)]
    return tool("todo_write", steps=steps)


def soak(seeds: range) -> list[Turn]:
    runs = [say(f"Running seed {seed}.", bash(f"python3 soak.py {seed}")) for seed in seeds]
    return [*runs, say("Every invoice's total was in range.")]


FIND_CALLERS = "Find every caller of percent_of, and say whether any relies on truncation."
TAX = Example(
    "acme",
    "Invoice tax is a cent or more too low. Fix the rounding.",
    [
        say(
            "I'll reproduce it first.", plan(0), bash("pytest -q --tb=short tests/test_invoice.py")
        ),
        say(
            "Two tests fail, and both get too little tax.",
            read("ledger/invoice.py"),
            tool("task", goal=FIND_CALLERS, read_only=True, model="cheaper"),
        ),
        say(
            "There are two causes:\n\n1. `percent_of` **truncates**, so 47.5 cents become 47.\n"
            "2. `Invoice.tax` rounds **each line**, so the error grows with the invoice.",
            plan(1),
            edit(
                "ledger/money.py",
                "\n\ndef percent_of(cents: int, percent: float) -> int:\n"
                "    return int(cents * percent / 100)\n",
                "\nfrom decimal import ROUND_HALF_UP, Decimal\n\n\n"
                "def percent_of(cents: int, percent: float) -> int:\n"
                '    """Half a cent rounds away from zero, so a refund mirrors its sale."""\n'
                "    exact = cents * Decimal(str(percent)) / 100\n"
                "    return int(exact.to_integral_value(ROUND_HALF_UP))\n",
            ),
            edit(
                "ledger/invoice.py",
                "sum(percent_of(line.cents, self.tax_percent) for line in self.lines)",
                "percent_of(self.subtotal, self.tax_percent)",
            ),
        ),
        say(
            "A refund must give back exactly the tax that was charged, so I'll test that too.",
            plan(2),
            tool(
                "write_file",
                path="tests/test_refunds.py",
                content="from ledger.money import percent_of\n\n\n"
                "def test_a_refund_returns_the_tax_that_was_charged():\n"
                "    assert percent_of(-250, 19) == -percent_of(250, 19) == -48\n",
            ),
            bash("pytest -q tests/test_invoice.py tests/test_refunds.py"),
        ),
        say("All five pass.", plan(3)),
        say(
            "Tax is now rounded **once for the whole invoice**, half up.\n\n"
            "- `percent_of` uses `Decimal`, where it truncated a float.\n"
            "- `Invoice.tax` taxes the subtotal, and not each line.\n"
            "- A new test holds that a refund returns the tax that was charged."
        ),
    ],
    {
        "checks": ["pytest -q tests/test_invoice.py"],
        "labels": {"repo": "ledger", "team": "billing"},
    },
    scripts={
        FIND_CALLERS: [
            say("Searching.", tool("grep", pattern="percent_of")),
            say("Only `Invoice.tax` calls it, in `ledger/invoice.py`. Nothing needs truncation."),
        ]
    },
)

OLD_DUE_DATE = "    return issued.replace(year=year, month=month + 1)"
CAP = "Cap the day at 28, which every month has."
CLAMP = "Clamp the day to the length of the target month, with calendar.monthrange."
DATES = Example(
    "globex",
    "Invoices issued on the 31st crash when their due date is computed.",
    [
        say("I'll look at the function.", read("ledger/dates.py")),
        say("February has no 31st. I see two ways.", tool("propose_plans", plans=[CAP, CLAMP])),
        say("A due date now falls on the last day of a month that is too short."),
    ],
    {"checks": ["pytest -q tests/test_dates.py"], "branches": 2, "labels": {"repo": "ledger"}},
    scripts={
        CAP: [
            say(
                "Capping the day.",
                edit("ledger/dates.py", "month + 1)", "month + 1, day=min(issued.day, 28))"),
                bash("pytest -q --tb=line tests/test_dates.py"),
            ),
            say("That loses a day.", tool("give_up", reason="A cap of 28 is wrong in leap years.")),
        ],
        CLAMP: [
            say(
                "Clamping the day.",
                edit(
                    "ledger/dates.py",
                    "from datetime",
                    "from calendar import monthrange\nfrom datetime",
                ),
                edit(
                    "ledger/dates.py",
                    OLD_DUE_DATE,
                    "    _, last_day = monthrange(year, month + 1)\n"
                    "    return date(year, month + 1, min(issued.day, last_day))",
                ),
                bash("pytest -q tests/test_dates.py"),
            ),
            say("A due date now falls on the last day of a month that is too short."),
        ],
    },
)

EXPORT = Example(
    "globex",
    "The CSV export breaks on customer names that contain a comma.",
    [
        say("I'll see how the rows are written.", read("ledger/export.py")),
        say(
            "The cells are joined by hand. The `csv` module quotes them properly.",
            tool(
                "multi_edit",
                path="ledger/export.py",
                edits=[
                    {
                        "old_string": "from ledger",
                        "new_string": "import csv\nimport io\n\nfrom ledger",
                    },
                    {
                        "old_string": '    return "".join(",".join(row) + "\\n" for row in rows)',
                        "new_string": "    text = io.StringIO()\n"
                        '    csv.writer(text, lineterminator="\\n").writerows(rows)\n'
                        "    return text.getvalue()",
                    },
                ],
            ),
        ),
        say("Now the test.", bash("pytest -q tests/test_export.py")),
        say("The export now quotes names, with the `csv` module."),
    ],
    {"checks": ["pytest -q tests/test_export.py"], "permission_mode": "PERMISSION_MODE_ASK"},
    until="input_needed",
)

CLEAN_UP = Example(
    "initech",
    "Remove the soak script, now that CI runs its own.",
    [
        say("First, does anything use it?", tool("grep", pattern="soak", ignore_case=True)),
        say("Nothing else mentions it.", bash("rm -v soak.py")),
        say("`soak.py` is gone."),
    ],
    {"permission_mode": "PERMISSION_MODE_ASK", "labels": {"team": "platform"}},
    until="input_needed",
)

BENT_TEST = Example(
    "initech",
    "Refunds print the wrong amount. Make tests/test_money.py pass.",
    [
        say("I'll run it.", bash("pytest -q --tb=short tests/test_money.py")),
        say("I'll make the test match.", edit("tests/test_money.py", '"-1.50"', '"-2.50"')),
        say("The test passes now."),
        say("I see no other way."),
    ],
    {"checks": ["pytest -q tests/test_money.py"], "max_check_rounds": 1},
)

NO_NETWORK = Example(
    "acme",
    "Convert invoices to euros at today's exchange rate.",
    [
        say("Are there rates in the project?", bash("grep -rniE 'rate|eur' ledger"))
        | {"faults": [503]},
        say(
            "There are none, and the sandbox has no network.",
            tool(
                "give_up",
                reason="I have no source of exchange rates. Name one, and allow its host.",
            ),
        ),
    ],
    {"labels": {"repo": "ledger", "team": "billing"}},
)

QUESTION = Example(
    "operator",
    "Explain how an invoice's total is computed.",
    [
        say("I'll read the code.", read("ledger/invoice.py"), read("ledger/money.py")),
        say(
            "The total is the subtotal plus tax, all in whole cents.\n\n"
            "| Part | How |\n|---|---|\n| `Line.cents` | unit price times quantity |\n"
            "| `subtotal` | the sum of the lines |\n| `tax` | each line's tax, truncated |"
        ),
    ],
    {"permission_mode": "PERMISSION_MODE_READ_ONLY"},
)

CANCELLED = Example(
    "globex",
    "Check the totals of a million random invoices.",
    soak(range(1, 4)),
    until="tool_call",
    cancel=True,
)

NIGHTLY = {"labels": {"repo": "ledger", "trigger": "nightly"}}
RUNNING = Example(
    "acme", "Soak-test invoice totals before the release.", soak(range(1, 40)), NIGHTLY, "tool_call"
)
QUEUED = Example(
    "acme", "Soak-test the totals again, with new seeds.", soak(range(40, 80)), NIGHTLY, "started"
)

# In the order in which they start. The last two must: one takes the slot that the other waits for.
EXAMPLES = [
    QUESTION,
    CANCELLED,
    NO_NETWORK,
    BENT_TEST,
    DATES,
    TAX,
    CLEAN_UP,
    EXPORT,
    RUNNING,
    QUEUED,
]

SCRIPTED = say(
    "I am the demo's scripted model, so I can't act on what you write. "
    "To use a real model, set `OPENROUTER_API_KEY` and run `workcell console`."
)
ANY_OTHER_TASK = [say("I'll look around.", bash("ls -la")), SCRIPTED]
