"""Expert parallelism beside DistributedDataParallel, with no framework.

torchrun --nproc-per-node 2 examples/ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from moe_integrations import MoE, add_aux_loss, clip_grad_norm_, init_distributed, parallelize

world = init_distributed()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), MoE(32, 64, num_experts=8, top_k=2), nn.Linear(32, 4))
model = parallelize(model.to(world.device))  # In place of DistributedDataParallel(model).
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

data = torch.Generator().manual_seed(0)
for step in range(1, 61):
    x = torch.randn(256, 4, generator=data).chunk(world.size)[world.rank].to(world.device)
    loss = F.mse_loss(model(x), x.sin())
    optimizer.zero_grad()
    add_aux_loss(model, loss).backward()  # Adds the balance loss.
    clip_grad_norm_(model, 1.0)  # In place of torch's, which would see only this rank's experts.
    optimizer.step()

    if step == 1 or step % 20 == 0:
        dist.all_reduce(total := loss.detach())
        if world.rank == 0:
            print(f"step {step}: loss {total / world.size:.4f}")

dist.destroy_process_group()
