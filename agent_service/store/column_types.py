"""The types that differ between the two databases. Migrations use them, so they never change."""

from typing import Any

from sqlalchemy import BigInteger, Integer, LargeBinary, Text
from sqlalchemy.types import UserDefinedType


class PgVector(UserDefinedType[str]):
    """pgvector's, of any length, written as a JSON list."""

    cache_ok = True

    def get_col_spec(self, **_: Any) -> str:
        return "vector"


# Ids sort by time only byte by byte: in Danish, for one, "aa" comes after "z".
Id = Text().with_variant(Text(collation="C"), "postgresql")
# SQLite numbers rows by itself only for INTEGER, which has 64 bits there.
Serial = Integer().with_variant(BigInteger(), "postgresql")
Embedding = LargeBinary().with_variant(PgVector(), "postgresql")
