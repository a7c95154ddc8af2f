"""An invoice and its totals."""

from dataclasses import dataclass, field

from ledger.money import percent_of


@dataclass(frozen=True)
class Line:
    description: str
    unit_cents: int
    quantity: int = 1

    @property
    def cents(self) -> int:
        return self.unit_cents * self.quantity


@dataclass
class Invoice:
    customer: str
    tax_percent: float
    lines: list[Line] = field(default_factory=list)

    @property
    def subtotal(self) -> int:
        return sum(line.cents for line in self.lines)

    @property
    def tax(self) -> int:
        return sum(percent_of(line.cents, self.tax_percent) for line in self.lines)

    @property
    def total(self) -> int:
        return self.subtotal + self.tax
