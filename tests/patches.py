"""Finds what importing an adapter has replaced in other libraries."""

import json
import subprocess
import sys

# It finds our code in other libraries by itself, so it also sees what `patch` did not put there.
FIND_OUR_CODE = """
import json, sys, types

def is_ours(value):
    if type(value) in (property, staticmethod, classmethod):
        return is_ours(value.fget if type(value) is property else value.__func__)
    if type(value).__name__ == "partial":
        return is_ours(value.func)
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__", "").startswith("moe_integrations")
    return str(type(value).__module__).startswith("moe_integrations")

for name in sys.argv[1:]:
    __import__(name)
modules = {getattr(m, "__name__", n): m for n, m in sys.modules.copy().items()}  # No aliases.
owners = {n: m for n, m in modules.items() if not n.startswith(("moe_", "_moe", "__"))}
for name, module in list(owners.items()):
    classes = [c for c in getattr(module, "__dict__", {}).values() if issubclass(type(c), type)]
    owners |= {f"{name}.{c.__name__}": c for c in classes if c.__module__ == name}
tables = {name: dict(getattr(owner, "__dict__", {})) for name, owner in owners.items()}
print(json.dumps([f"{o}.{n}" for o, table in tables.items() for n in table if is_ours(table[n])]))
"""


def patched_by(*modules):
    command = [sys.executable, "-c", FIND_OUR_CODE, *modules]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300).stdout
    return set(json.loads(output.splitlines()[-1]))
