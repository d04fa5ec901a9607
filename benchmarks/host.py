"""What a step asks of the host of a GPU, counted on the tests' pretended GPU: python -m benchmarks.host

The model has the default one's depth and next to no width.
"""

import sys
import tempfile
from pathlib import Path

from minigrpo.trainer import rewards_of, sample_and_score

from .contenders import Workload, trainer_for
from .random_model import write_random_model


def main() -> None:
    sys.path.append(str(Path(__file__).parent.parent / "tests"))
    from pretend_cuda import pretend_cuda

    with tempfile.TemporaryDirectory() as scratch:
        narrow = {"hidden_size": 4, "shared_intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
        model = write_random_model(Path(scratch), vocab_size=2000, **narrow)
        with pretend_cuda() as gpu:
            trainer = trainer_for(Workload(model, "cuda", "fp32", 16, 256, 48, steps=1, lora_rank=2, tuned=True))
            before = gpu.waits
            groups = sample_and_score(trainer, 1)
            sampled = gpu.waits
            trainer.learn(groups, trainer.algorithm.advantages(rewards_of(groups)), 1)
    print(f"waits in sampling: {sampled - before}\nwaits in learning: {gpu.waits - sampled}")
    print(f"graphs recorded: {gpu.graphs}\noperations in a decode step: {gpu.operations_in_graph}")


if __name__ == "__main__":
    main()
