"""A pytest test that builds a real DeepSpeed engine in one worker and then in two."""

import pytest

from launcher.testing import distributed_test


@distributed_test(world_size=[1, 2], stall_timeout=120)  # one rank may be compiling DeepSpeed's extensions
def test_the_weight_follows_the_mean_gradient():
    import deepspeed
    import torch

    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    mean_input = (engine.world_size + 1) / 2

    for step in range(1, 4):
        engine.backward(engine(torch.full((1, 1), engine.global_rank + 1.0, device=engine.device)).sum())
        engine.step()
        assert model.weight.item() == pytest.approx(-0.1 * mean_input * step)
