"""Cache sizes are this CPU's only in code for this CPU."""

from tvm_tf_frontend.compiler import resolve_target
from tvm_tf_frontend.compiler.cpu import machine


def test_cache_sizes(tmp_path, monkeypatch):
    caches = [
        ("1", "Data", "48K"),
        ("1", "Instruction", "64K"),
        ("2", "Unified", "1280K"),
        ("3", "Unified", "512K"),
    ]
    for number, cache in enumerate(caches):
        (folder := tmp_path / f"index{number}").mkdir()
        for name, text in zip(("level", "type", "size"), cache, strict=True):
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CACHES", tmp_path)
    here, other = (machine.Cpu.of(resolve_target(name)) for name in ("llvm", "x86-64-v3"))
    assert (here.level1_bytes, here.level2_bytes) == (48 << 10, 1280 << 10)
    assert (other.level1_bytes, other.level2_bytes) == (32 << 10, 512 << 10)
