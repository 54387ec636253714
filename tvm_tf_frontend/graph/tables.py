"""The ops that make a lookup table, and the variables that hold a compiled one."""

STATIC_TABLES = frozenset({"HashTable", "HashTableV2"})
MUTABLE_TABLES = frozenset(
    f"Mutable{kind}{version}"
    for kind in ("HashTable", "HashTableOfTensors", "DenseHashTable")
    for version in ("", "V2")
)
PARTS = ("keys", "values", "slots")


def part_name(table: str, part: str) -> str:
    return f"{table}/{part}"
