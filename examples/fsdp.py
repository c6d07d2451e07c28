"""Expert parallelism beside FSDP2, with no framework. No rank ever holds all the experts.

    torchrun --nproc-per-node 2 examples/fsdp.py

It leaves the folder `checkpoint`, from which a second run, on any number of ranks, goes on.
"""

from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from moe_integrations import MoE, add_aux_loss, clip_grad_norm_, init_distributed, parallelize
from moe_integrations.checkpoint import load_checkpoint, save_checkpoint


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(4, 32), nn.Linear(32, 4)
        self.layers = nn.ModuleList(MoE(32, 64, num_experts=8, device="meta") for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.last(x)


world = init_distributed()
torch.manual_seed(0)
with world.device:
    model = Model()
parallelize(model, fsdp=True)  # Allocates this rank's experts, and calls fully_shard.
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
done = load_checkpoint("checkpoint", model, optimizer) if Path("checkpoint").exists() else 0

for step in range(done + 1, done + 41):
    data = torch.Generator().manual_seed(step)
    x = torch.randn(256, 4, generator=data).chunk(world.size)[world.rank].to(world.device)
    loss = F.mse_loss(model(x), x.sin())
    optimizer.zero_grad()
    add_aux_loss(model, loss).backward()
    clip_grad_norm_(model, 1.0)
    optimizer.step()

    if step == 1 or step % 20 == 0:
        dist.all_reduce(total := loss.detach())
        if world.rank == 0:
            print(f"step {step}: loss {total / world.size:.4f}")

save_checkpoint("checkpoint", model, optimizer, extra=step)
dist.destroy_process_group()
