"""Tests of `benches/peers`, with stand-ins for a machine that has two GPUs.

Run as `python tests/peers.py`. They need neither PyTorch nor a built fusestep.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

PEERS = Path(__file__).resolve().parents[1] / "benches" / "peers"
sys.path.insert(0, str(PEERS))

from comparison import same_card
from processes import Failure

FUSESTEP = """
import json, os, sys, time
line, faults = " ".join(sys.argv[1:]), os.environ["FAULTS"]
with open("calls", "a") as calls:
    print(line, file=calls)
if "devices" in line:
    for pci in ["0000:01:00.0", "0000:02:00.0"]:
        print(json.dumps({"kind": "gpu", "device": "H100", "driver": "Vulkan, 1", "pci": pci}))
elif "verify" in line:
    print(json.dumps({"check": "lion", "passed": "verify" not in faults, "worst": 7}))
    sys.exit("1 check differs" if "verify" in faults else 0)
elif "--tune" in line:
    time.sleep(600 if "tune" in faults and "int8" in line else 0)
    print("Fastest: --shape", "64x8," if "--state" in line else "128x2,")
elif "--list" in line:
    print(json.dumps({"shapes": [[2, [3, 5]]]}))
elif "sgd" in faults and "sgd" in line:
    sys.exit("wrong <b>|weights")
else:
    ms = 0.4 if "int8" in line else 0.5 if "bf16" in line else 0.25 if "1000x" in line else 1
    ms *= 1.2 if "slow" in faults and "bf16" in line else 1
    keys = "device shape params dispatches bytes_per_param fits_cache gb_per_s latency_ms"
    times = {"median_ms": ms, "host_ms": 0.3, "ceiling_ms": 0.95 * ms}
    print(json.dumps(dict.fromkeys(keys.split(), 0) | times))
"""

STEPS = """
import os, time
faults = os.environ["FAULTS"]
def describe(device):
    assert "cuda" not in faults, "no CUDA"
    return {"version": "2", "device": "H100", "pci": "0000:02:00.0"}
def copy_gb_per_s(device, seconds): return 3000
def forget(): pass
def prepare(job, peer): time.sleep(600 if "compile" in faults else 0)
def time_peer(job, peer, seconds):
    assert job.shapes == ((2, (3, 5)),)
    if "crash" in faults and peer.name == "default":
        os._exit(9)
    if "capture" in faults and peer.graphed:
        raise RuntimeError("capture failed")
    ms = {"fused+graph": 1.05, "lean+graph": 1.1, "compiled": 1.5}.get(peer.name, 2.0)
    return ms, ms + 1
"""


class WithStandIns(unittest.TestCase):
    def run_script(self, faults, script, *arguments):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        shutil.copytree(PEERS, self.folder, dirs_exist_ok=True)
        (self.folder / "steps.py").write_text(STEPS)
        (self.folder / "fusestep").write_text(f"#!{sys.executable} -S{FUSESTEP}")
        (self.folder / "fusestep").chmod(0o755)
        return subprocess.run(
            [sys.executable, script, *arguments],
            cwd=self.folder,
            env=os.environ | {"FAULTS": faults},
            capture_output=True,
            text=True,
            check=False,
            timeout=300,
        )

    def compare(self, faults, options):
        arguments = (
            f"--binary fusestep --device gpu --json --rounds 2 {options}".split()
        )
        done = self.run_script(faults, "compare.py", *arguments)
        return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]

    def hardware_run(self, faults, *arguments):
        done = self.run_script(faults, "hardware_run.py", "fusestep", *arguments)
        return done.returncode, (self.folder / "hardware-report.md").read_text()

    def test_the_ratio_is_against_the_fastest_mode_and_counts_our_host_time(self):
        status, (row,) = self.compare("", "--rule adamw --tensors 1000x1024")
        self.assertEqual(
            (status, row["peer"], len(row["peers"])), (0, "fused+graph", 5)
        )
        self.assertAlmostEqual(row["speedup"], 1.05 / 0.3)

    def test_peer_modes_that_crash_raise_or_hang_leave_the_others(self):
        options = "--rule adamw --tensors gpt2 --compile-seconds 0.5"
        status, (row,) = self.compare("crash capture compile", options)
        self.assertEqual((status, row["peers"]), (0, {"fused": 2.0}))
        expected = {
            "default": "its process died",
            "fused+graph": "RuntimeError: capture failed",
            "compiled": "it ran out of time",
            "compiled+graph": "it ran out of time",
        }
        self.assertEqual(row["peer_problems"], expected)

    def test_a_good_run_is_tuned_on_pytorchs_card_and_meets_its_targets(self):
        status, report = self.hardware_run("")
        self.assertIn("6 of 6 parts worked. Targets: 27 met.", report)
        self.assertIn(
            "| adamw bf16+int8 on gpt2 | speed-up | 2.2 | 2.62 | met |", report
        )
        self.assertEqual(status, 0)
        for call in (self.folder / "calls").read_text().splitlines():
            if not call.startswith(("devices", "bench --list")):
                self.assertIn("--device 0000:02:00.0", call)
            if call.startswith("bench --json"):
                is_narrow = "--state" in call
                self.assertIn("--shape 64x8" if is_narrow else "--shape 128x2", call)

    def test_a_missed_target_fails_the_run(self):
        status, report = self.hardware_run("slow")
        self.assertIn("| adamw bf16 on gpt2 | speed-up | 1.8 | 1.75 | MISSED |", report)
        self.assertEqual(status, 1)

    def test_the_run_goes_on_past_failures_and_ends_in_time(self):
        start = time.monotonic()
        status, report = self.hardware_run("verify tune compile sgd", "--seconds", "40")
        self.assertLess(time.monotonic() - start, 50)
        self.assertEqual(status, 1)
        for expected in [
            "## Verify: FAILED",
            "lion: 7",
            "bf16+int8 keeps its default shape: it ran out of time",
            "| sgd f32 on gpt2 | speed-up | 1.0 | - | not measured |",
            "\n    sgd f32 on gpt2: exit status 1: wrong <b>|weights",
            "| adamw f32 on gpt2 | speed-up | 1.0 | 1.05 | met against the modes that ran |",
            "| adamw ema on gpt2 | share of the ceiling | 0.9 | 0.95 | met |",
        ]:
            self.assertIn(expected, report)

    def test_without_cuda_the_shares_are_still_judged_and_names_stay_text(self):
        status, report = self.hardware_run("cuda", "--model", "<b>|")
        self.assertIn("PyTorch cannot take part: AssertionError: no CUDA", report)
        self.assertIn("Targets: 17 met, 10 not measured.", report)
        self.assertIn(r"| adamw f32 on \<b\>\| | speed-up |", report)
        self.assertEqual(status, 1)


class SameCard(unittest.TestCase):
    def test_a_name_decides_only_where_no_address_can(self):
        def adapter(pci, backend="Vulkan"):
            return {
                "kind": "gpu",
                "device": "H100",
                "driver": f"{backend}, 1",
                "pci": pci,
            }

        card = {"device": "H100", "pci": "0000:02:00.0"}
        self.assertEqual(same_card([adapter(None), adapter(None, "Gl")], card), "H100")
        self.assertEqual(
            same_card([adapter("0000:01:00.0")], card | {"pci": ""}), "H100"
        )
        for adapters in [[], [adapter("0000:01:00.0")], [adapter(None), adapter(None)]]:
            with self.assertRaises(Failure):
                same_card(adapters, card)


if __name__ == "__main__":
    unittest.main()
