"""The guest's memory across a pause stays small, and survives a write that was cut short."""

from sandbox_service.guest import ledger


def test_the_next_guest_gets_the_latest_of_all_that_is_still_wanted(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "LEDGER", str(path := tmp_path / "ledger"))
    first = ledger.Ledger()
    first.note("unclaimed", "key", "kept")
    second, wanted = ledger.Ledger(), {}
    second.load()
    second.take("command", wanted.items)
    for number in range(2000):
        wanted[str(number % 3)] = value = [number, "x" * 1000]
        second.note("command", str(number % 3), value)
    assert path.stat().st_size < 300_000
    with path.open("ab") as file:
        file.write(b'["command","0",[5')

    (third := ledger.Ledger()).load()
    assert third.take("command", list) == wanted
    assert third.take("unclaimed", list) == {"key": "kept"}
