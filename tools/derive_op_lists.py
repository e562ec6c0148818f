"""Rewrites the derived lists in support_ops/ from the installed torch. Run it after upgrading torch.

Names already listed are kept, so that the lists go on covering older releases. An op is listed if one of its
schemas returns or changes a tensor, or if it is a Python function that supports `__torch_function__`.
Whatever support_ops/excluded.yaml names is left out.
"""

import inspect
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

import torch
import yaml

FOLDER = Path(__file__).parents[1] / "support_ops"
NAMESPACES = {
    "torch": {
        "": torch,
        "fft.": torch.fft,
        "linalg.": torch.linalg,
        "special.": torch.special,
        "sparse.": torch.sparse,
    },
    "tensor": {"": torch.Tensor},
    "functional": {"": torch.nn.functional},
}


def schema_makes_tensor(aten_name: str) -> bool:
    return any(
        any("Tensor" in str(result.type) for result in schema.returns)
        or any("Tensor" in str(arg.type) and arg.alias_info and arg.alias_info.is_write for arg in schema.arguments)
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{aten_name}")
    )


def derive(family: str) -> Iterator[str]:
    if family == "aten":
        names = {name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name[:6] == "aten::"}
        yield from filter(schema_makes_tensor, names)
        return
    overridable = torch.overrides.get_testing_overrides()
    for prefix, namespace in NAMESPACES[family].items():
        for name in dir(namespace):
            value = getattr(namespace, name, None)
            if name.startswith("__") or not inspect.isroutine(value):
                continue
            if inspect.isfunction(value):
                if not name.startswith("_") and (
                    value in overridable or "handle_torch_function" in value.__code__.co_names
                ):
                    yield prefix + name
            elif schema_makes_tensor(name if not prefix else value.__name__) or schema_makes_tensor(value.__name__):
                yield prefix + name


def main() -> None:
    excluded = yaml.safe_load((FOLDER / "excluded.yaml").read_text())
    for family in (*NAMESPACES, "aten"):
        path = FOLDER / f"{family}.yaml"
        listed = yaml.safe_load(path.read_text()) if path.exists() else []
        patterns = [pattern for patterns in excluded[family].values() for pattern in patterns]
        names = sorted(name for name in {*listed, *derive(family)} if not any(fnmatchcase(name, p) for p in patterns))
        path.write_text(
            f"# tools/derive_op_lists.py adds to this list, and keeps what was added by hand.\n{yaml.safe_dump(names)}"
        )
        print(f"{family}: {len(names)} ops")


if __name__ == "__main__":
    main()
