"""Runs scripts/check-gpu over fake commands and peers, which fail and hang on request.

The tests of the stages run the real NORMKILN_COMMAND, and need the stand-in driver on LD_LIBRARY_PATH.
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

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
NARROWED = "--dtype", "f32", "--op", "layer_norm"
SLEEP = shutil.which("sleep")
CHECK = "echo '9 passed, 0 failed, 0 skipped'"
CLEAN = "echo '========= ERROR SUMMARY: 0 errors'"


def bench_report():
    line = {
        "op": "layer_norm",
        "residual": False,
        "dtype": "f32",
        "rows": 8,
        "width": 64,
        "microseconds": 10.0,
        "time_over_copy": 1.25,
    }
    report = {"gpu": "Some GPU", "results": [{"pass": name, **line} for name in ("forward", "backward")]}
    return f"echo '{json.dumps(report)}'"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class CheckGpu(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp(prefix="check gpu "), "scripts")
        self.addCleanup(shutil.rmtree, self.folder.parent)
        self.folder.mkdir()
        self.benchmarks = shutil.copytree(SCRIPTS.parent / "benchmarks", self.folder.parent / "benchmarks")
        for name in ("check-gpu", "gpu_torch.py"):
            shutil.copy(SCRIPTS / name, self.folder)
        # This hides a PyTorch that the machine may have.
        (self.folder / "torch.py").write_text("raise ModuleNotFoundError('no torch here')")
        shutil.copy(self.folder / "torch.py", self.benchmarks)
        self.normkiln()

    def command(self, name, body):
        (self.folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.folder / name).chmod(0o755)

    def normkiln(self, check=CHECK, bench=None):
        self.command("normkiln", f'if [ "$1" = check ]; then {check}; else {bench or bench_report()}; fi')

    def expect(self, status, patterns, *flags):
        run = subprocess.run(
            [sys.executable, self.folder / "check-gpu", *NARROWED, "--logs", self.folder / "logs", *flags],
            env={**os.environ, "PATH": str(self.folder), "CUDA_HOME": str(self.folder)},
            capture_output=True,
            text=True,
            timeout=60,
        )
        for pattern in patterns:
            self.assertRegex(run.stdout + run.stderr, pattern)
        self.assertEqual(run.returncode, status, run.stdout + run.stderr)
        return run.stdout

    def test_the_report_can_be_pasted_and_absent_peers_fail_nothing(self):
        row = r"forward +f32 +8x64 +10\.0 +80% +- +\[1\] +- +\[2\] +- +\[3\] +- +\[4\]\n"
        output = self.expect(0, [row, r"\[1\] eager: .*no torch here", r"\[3\] liger: "])
        self.assertRegex(output, r"(?s)\A```text\nnormkiln .*\nPASSED in \d+ s\n```\n\Z")
        self.assertNotIn(str(self.folder), output)
        self.assertIn("enable(cuda=True): not run (no torch here)", output)
        self.assertNotIn("MADE UP", output)

    def test_the_check_of_the_torch_integration_counts(self):
        (self.folder / "gpu_torch.py").write_text("print('9 passed, 0 failed')")
        self.expect(0, [r"enable\(cuda=True\): passed \(9 passed"])
        (self.folder / "gpu_torch.py").write_text("print('RMSNorm FAILED: y'); print('8 passed, 1 failed'); exit(1)")
        self.expect(1, [r"enable\(cuda=True\): FAILED \(8 passed, 1 failed\)\n  RMSNorm FAILED: y"])

    def test_the_real_bench_fills_the_table_and_the_stand_in_is_not_taken_for_a_gpu(self):
        self.normkiln(bench='exec "$NORMKILN_COMMAND" "$@"')
        rows = [rf"{name} +f32 +4x64 +[\d.]+ +\d+% " for name in ("forward", "backward")]
        self.expect(0, [*rows, "TIMES ARE MADE UP"], "--shape", "4x64", "--seconds", "0")

    def test_each_stage_runs_on_the_stand_in_driver_from_a_bundle(self):
        def stage(script, *words, **variables):
            flags = ["--shape", "3x64", "--dtype", "bf16", "--seconds", "0", "--logs", self.folder / "logs"]
            command = [sys.executable, script, *words, *flags]
            run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
            self.assertEqual(run.returncode, 0, run.stdout + run.stderr)
            return run.stdout, json.loads((self.folder / "logs/results.json").read_text())

        self.assertRegex(
            stage(SCRIPTS / "check-gpu", "bundle", os.environ["NORMKILN_COMMAND"], "--limit", "10")[0], r"\d+ MiB"
        )
        shutil.unpack_archive(self.folder / "logs/check-gpu.tar.gz", self.folder / "there")
        script = self.folder / "there/check-gpu/check-gpu"
        # Before torch is hidden: the bundle has all that the peers import.
        subprocess.run(
            [sys.executable, script.parent / "gpu_peers.py", "--help"], check=True, stdout=subprocess.DEVNULL
        )
        shutil.copy(self.folder / "torch.py", script.parent)

        self.assertRegex(
            stage(script, "check", "--op", "layer_norm_i8,add_rms_norm_i8")[0],
            r"check layer_norm_i8: passed \(\d+ passed",
        )
        timed = {(result["op"], result["residual"]) for result in stage(script, "time")[1]["results"]}
        self.assertLessEqual(
            {("layer_norm", False), ("rms_norm", False), ("rms_norm", True), ("gated_rms_norm", False)}, timed
        )
        peers = stage(script, "peers")[1]["peers"]
        self.assertEqual(set(peers), {"eager", "cudnn", "liger", "compile"})
        self.assertIn("no torch here", str(peers["eager"]))
        self.command("compute-sanitizer", f'while [ "$2" != check ]; do shift; done; "$1" list "$5" "$6" && {CLEAN}')
        self.assertIn("rms_norm racecheck: passed", stage(script, "sanitize", PATH=str(self.folder))[0])
        stage(script, "tune", "--limit", "8")
        self.assertIn("stand-in", (self.folder / "logs/cuda.json").read_text())

    def test_an_unknown_stage_is_refused(self):
        self.expect(2, ["unknown stage 'chek'; expected one of check, time"], "chek")

    def test_a_failed_check_fails_the_run_and_names_the_kernel(self):
        self.normkiln(check="echo 'some_kernel   7.00 FAILED at y'; echo '8 passed, 1 failed'; exit 1")
        self.expect(1, [r"check: FAILED \(8 passed, 1 failed\)\n  some_kernel 7.00", "bench f32: passed", "\nFAILED"])

    def test_a_failed_bench_keeps_the_other_dtypes(self):
        self.normkiln(bench=f'case "$*" in *bf16*) echo "y is wrong" >&2; exit 1;; esac; {bench_report()}')
        self.expect(1, [r"bench bf16: FAILED \(y is wrong\)", "backward +f32"], "--dtype", "bf16,f32")

    def test_a_bench_without_results_fails(self):
        self.normkiln(bench="echo nothing")
        self.expect(1, ["bench f32: FAILED"])

    def test_a_hanging_part_is_ended_with_its_children_and_the_rest_run(self):
        self.normkiln(check=f"{SLEEP} 100 & echo $!; wait")
        start = time.monotonic()
        self.expect(1, ["check: DID NOT FINISH", "bench f32: passed"], "--limit", "8")
        self.assertLess(time.monotonic() - start, 20)
        self.assertFalse(is_running(int((self.folder / "logs/check.out").read_text())))

    def test_a_sanitizer_passes_only_with_a_clean_summary_and_status(self):
        self.expect(0, ["compute-sanitizer: not run"], "sanitize")
        for racecheck, status, verdict in [
            (CLEAN, 0, "passed"),
            ("echo 'some_kernel  ========= Error: Race reported'; exit 1", 1, r"FAILED \(Error: Race reported\)"),
            ("echo '========= RACECHECK SUMMARY: 2 hazards displayed (0 errors, 2 warnings)'", 1, "FAILED"),
            (f"{CLEAN}; exit 1", 1, "FAILED"),
            ("true", 1, "FAILED"),
        ]:
            with self.subTest(racecheck):
                self.command("compute-sanitizer", f'if [ "$2" = racecheck ]; then {racecheck}; else {CLEAN}; fi')
                self.expect(status, [f"racecheck: {verdict}", "memcheck: passed", "synccheck: passed"], "sanitize")

    def test_a_peer_that_refuses_crashes_or_hangs_keeps_its_other_times(self):
        (self.benchmarks / "gpu_peers.py").write_text(
            """
import json, os, signal, sys, time
peer, _, first, second = sys.argv[1:]
print("a library's warning")
times = {"eager": 30, "cudnn": 5, "liger": 20, "compile": 12}
print(json.dumps({"case": first, "microseconds": times[peer]}), flush=True)
if peer in ("eager", "liger"):
    print(json.dumps({"case": second, "reason": "no such plan"}))
elif peer == "cudnn":
    os.kill(os.getpid(), signal.SIGKILL)
else:
    time.sleep(100)
"""
        )
        rows = [
            r"forward .* 30\.0 +3\.00x +5\.0 +0\.50x +20\.0 +2\.00x +12\.0 +1\.20x\n",
            r"backward .*80%( +- +\[\d\]){4}\n",
        ]
        reasons = ["eager: no such plan", "cudnn: ended by signal 9", "compile: did not finish in time"]
        self.expect(0, rows + reasons, "--limit", "5")

    def test_a_command_that_cannot_run_is_named(self):
        self.expect(2, ["found no executable at /no/normkiln"], "/no/normkiln")
        (self.folder / "normkiln").write_bytes(b"\0")
        self.expect(1, ["not run: .*Exec format error"])


if __name__ == "__main__":
    unittest.main()
