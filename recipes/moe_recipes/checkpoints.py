"""`moe checkpoint`: looks into the folders that `save_checkpoint` writes, and converts them."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from moe_integrations.checkpoint.folder import Stored
from moe_integrations.checkpoint.save import save_weights
from moe_integrations.tutel.checkpoint import files, names
from moe_recipes.setup.command import require_fairseq


def inspect(checkpoint: Path) -> None:
    stored = Stored(checkpoint)
    weights = {key: tensor for key, tensor in stored.tensors.items() if key.startswith("model.")}
    print(f"Format {stored.manifest['version']}")
    print(f"Weights: {sum(t.size.numel() for t in weights.values()):,} in {len(weights)} tensors")
    print(f"Optimizers: {len(stored.manifest['optimizers'])}")
    extra = stored.manifest["extra"]
    print(f"Extra: {list(extra) if isinstance(extra, dict) else type(extra).__name__}")
    for key, tensor in sorted(weights.items()):
        dtype = str(tensor.properties.dtype).removeprefix("torch.")
        name = key.removeprefix("model.")
        print(f"  {name!r} {list(tensor.size)} {dtype}, blocks: {len(tensor.chunks)}")


def merge(checkpoint: Path, output: Path) -> None:
    _require_new(output)
    weights = Stored(checkpoint).weights()
    output.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, draft := output.with_name(f"{output.name}.partial"), {"format": "pt"})
    draft.replace(output)


def from_tutel(
    inputs: str, output: Path, ranks: int, namespace: str, num_experts: int, keep_names: bool
) -> None:
    _require_new(output)
    _, whole = files.read_ranks(inputs, ranks, namespace, num_experts)
    if others := [key for key, value in whole.items() if not isinstance(value, torch.Tensor)]:
        raise ValueError(
            f"{others[0]!r} is not a tensor; give the state dict's place as --namespace"
        )
    save_weights(output, whole if keep_names else names.from_tutel(whole))


def to_tutel(checkpoint: Path, outputs: str, ranks: int, namespace: str) -> None:
    for path in files.rank_paths(outputs, ranks):
        _require_new(Path(path))
    contents = whole = names.to_tutel(Stored(checkpoint).weights())
    for key in filter(None, reversed(namespace.split("/"))):
        contents = {key: contents}
    files.write_ranks(outputs, ranks, contents, whole)


def from_fairseq(checkpoint: Path, output: Path) -> None:
    _require_new(output)
    require_fairseq()
    from moe_integrations.fairseq.branch import read_branch_checkpoint

    state = read_branch_checkpoint(checkpoint)
    output.parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, draft := output.with_name(f"{output.name}.partial"))
    draft.replace(output)
    print(f"Wrote the weights and flags to {output}. An optimizer will start afresh.")


def _require_new(path: Path) -> None:
    if path.exists():
        raise ValueError(f"{str(path)!r} exists; give a new name, or remove it")
