"""A month of made-up usage, so that the demo's charts have something to show."""

import random
import time
from datetime import UTC, datetime
from pathlib import Path

from sqlalchemy import create_engine, insert

from agent_service.settings import AgentSettings
from agent_service.store.schema import usage

DAYS = 29
TASKS_A_DAY = {"acme": 34, "globex": 21, "initech": 9}


def add_history(database: Path) -> None:
    """No RPC can write the past, so this goes straight to the table."""
    chance, settings, rows = random.Random(0), AgentSettings(), []
    # Each model's share of the tasks, and its price for a million tokens.
    models = {settings.primary_model: (0.75, 1.9), settings.fallback_model: (0.25, 0.4)}
    blank = {column.name: 0 for column in usage.c} | {"source": "demo"}
    for back in range(1, DAYS + 1):
        hour = int(time.time() // 3600) - 24 * back
        is_weekend = datetime.fromtimestamp(hour * 3600, UTC).weekday() >= 5
        for tenant, usual in TASKS_A_DAY.items():
            tasks = usual * chance.uniform(0.7, 1.2) * (0.3 if is_weekend else 1) * (1 - back / 90)
            key = blank | {"tenant": tenant, "hour": hour}
            rows.append(key | {"model": "", "sandbox_seconds": tasks * chance.uniform(150, 260)})
            for model, (share, price) in models.items():
                rows.append(key | {"model": model} | _amounts(chance, tasks * share, price))
    engine = create_engine(f"sqlite:///{database}")
    with engine.begin() as connection:
        connection.execute(insert(usage), rows)
    engine.dispose()


def _amounts(chance: random.Random, tasks: float, price: float) -> dict[str, float]:
    succeeded = round(tasks * chance.uniform(0.76, 0.94))
    tokens = tasks * chance.uniform(70_000, 110_000)
    return {
        "succeeded_tasks": succeeded,
        "failed_tasks": round(tasks) - succeeded,
        "verified_tasks": round(0.85 * succeeded),
        "prompt_tokens": round(0.95 * tokens),
        "completion_tokens": round(0.05 * tokens),
        "cached_tokens": round(0.6 * tokens),
        "cost_usd": tokens * price / 1e6,
    }
