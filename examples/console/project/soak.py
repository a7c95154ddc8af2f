"""Checks random invoices at a gentle pace: `python3 soak.py SEED`."""

import random
import sys
import time

from ledger.invoice import Invoice, Line

pick = random.Random(sys.argv[1]).randint
for batch in range(1, 31):
    for _ in range(200):
        invoice = Invoice("Soak", 19, [Line("Item", pick(1, 99_999)) for _ in range(pick(1, 9))])
        assert invoice.subtotal <= invoice.total < 2 * invoice.subtotal, invoice
    print(f"batch {batch:2} of 30: {200 * batch:,} invoices hold", flush=True)
    time.sleep(3)
