"""Answers each optimizer's name with the processor time of a launch-bound training step."""

import contextlib
import importlib
import sys
import time
from typing import Any

STEPS = 5
# The ring's pages are allocated during its first lap, which is 240 steps. Training is far longer.
WARM_UP_STEPS = 260

torch: Any = importlib.import_module("torch")
nn = torch.nn
tool = sys.argv[1]

blocks = [nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU()) for _ in range(12)]
model = nn.Sequential(nn.Embedding(100, 16), *blocks, nn.Linear(16, 10)).cuda()
optimizers = {
    "default": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
    "foreach=False": torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False),
}
tokens, labels = torch.randint(100, (32,)).cuda(), torch.randint(10, (32,)).cuda()

if tool == "anomaly":
    torch.autograd.set_detect_anomaly(True, check_nan=False)
if tool == "memory":
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)


def observer() -> Any:
    if tool != "profiler":
        return contextlib.nullcontext()
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_stack=True)


def train(optimizer: Any, steps: int) -> None:
    for _ in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens), labels)
        loss.backward()
        optimizer.step()
        loss.item()


train(optimizers["foreach=False"], WARM_UP_STEPS)
for request in sys.stdin:
    chosen = optimizers[request.strip()]
    with observer():
        # The other processes have had the caches since.
        train(chosen, 1)
        start = time.process_time_ns()
        train(chosen, STEPS)
        elapsed = time.process_time_ns() - start
    print(elapsed / STEPS, flush=True)
