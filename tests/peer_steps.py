"""Tests that the PyTorch steps in `benches/peers` do the work that they are timed for.

Run as `python tests/peer_steps.py`. They need PyTorch.
"""

import sys
import unittest
from pathlib import Path
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "benches" / "peers"))

import steps
from suites import Job, Peer

JOB = Job("cpu", "adamw", "f32", ((2, (30, 5)), (1, ())))


class Steps(unittest.TestCase):
    def test_the_lean_step_unscales_clips_and_skips_as_the_usual_one_does(self):
        runs = []
        for make in (steps.RECIPES["scaler+fused"], steps.lean):
            # Unlike Adam's, these steps show a wrong factor on the gradients.
            params = steps.random_params(JOB)
            with mock.patch.object(steps, "LOSS_SCALE", 1024.0):
                step = make("momentum", params)
            # Clipped, not clipped, and skipped.
            for size in (1024.0, 10.0, float("inf")):
                for param in params:
                    param.grad.uniform_(-1, 1).mul_(size)
                step()
            runs.append(params)
        torch.testing.assert_close(*runs, rtol=0, atol=2e-7)
        self.assertGreater((runs[0][0] - steps.random_params(JOB)[0]).norm(), 1e-3)

    def test_gradients_keep_their_size_over_a_run_of_full_steps(self):
        for recipe in ("scaler+default", "scaler+fused", "lean"):
            step, params = steps.built(JOB, Peer(recipe))
            self.assertEqual([p.shape for p in params], [(30, 5), (30, 5), ()])
            for _ in range(200):
                step()
            norm = torch.nn.utils.get_total_norm([param.grad for param in params])
            self.assertAlmostEqual(norm.item(), 1, places=2)

    def test_a_step_that_does_nothing_is_not_timed(self):
        idle = {"idle": lambda rule, params: lambda: None}
        with mock.patch.dict(steps.RECIPES, idle), self.assertRaises(RuntimeError):
            steps.time_peer(JOB, Peer("idle"), 0.01)

    def test_a_gpu_gets_five_milliseconds_of_steps_between_waits(self):
        clock = [0.0]

        def spend(ms):
            clock[0] += ms / 1e3

        with (
            mock.patch.object(steps.time, "perf_counter", lambda: clock[0]),
            mock.patch.object(steps, "synchronize", lambda device: spend(0.1)),
        ):
            among_many, alone = steps.times_ms(lambda: spend(0.02), "cuda", 0.1)
        self.assertAlmostEqual(alone, 0.12)
        self.assertAlmostEqual(among_many, 0.02 * (1 + 0.1 / 5), places=4)


if __name__ == "__main__":
    unittest.main()
