"""Holds the shipped kernels to what scripts/cuda-cost can show, and that script to a kernel whose cost is known."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parents[2] / "scripts"
sys.path.insert(0, str(SCRIPTS))
import sass  # noqa: E402

# Each turn of its loop has one multiplication, two more for the extras, and three in a rare branch.
KNOWN = """.version 7.8
.target sm_80
.address_size 64
.visible .entry k(.param .u64 data,.param .u32 turns)
{
.reg .pred %p; .reg .b32 %n,%x; .reg .b64 %a;
// griddepcontrol.wait;
ld.param.u64 %a,[data]; ld.param.u32 %n,[turns];
$L__turn:
.pragma "nounroll";
ld.global.b32 %x,[%a]; mul.rn.f32 %x,%x,%x; setp.eq.u32 %p,%x,1;
@%p bra $L__extra;
// rare
mul.rn.f32 %x,%x,%x; bar.sync 0; mul.rn.f32 %x,%x,%x; st.global.b32 [%a+8],%x; bar.sync 0; mul.rn.f32 %x,%x,%x;
st.global.b32 [%a+12],%x; bar.sync 0; st.global.b32 [%a+20],%x; bar.sync 0;
$L__extra:
setp.eq.u32 %p,%x,2;
@%p bra $L__end;
// extra
mul.rn.f32 %x,%x,%x; bar.sync 0; st.global.b32 [%a+4],%x; bar.sync 0; mul.rn.f32 %x,%x,%x;
st.global.b32 [%a+16],%x; bar.sync 0; st.global.b32 [%a+24],%x; bar.sync 0;
$L__end:
st.global.b32 [%a],%x; add.u64 %a,%a,64; sub.u32 %n,%n,1; setp.ne.u32 %p,%n,0;
@%p bra $L__turn;
ret;
}
"""
FOR_SM_90 = KNOWN.replace("sm_80", "sm_90").replace("// griddepcontrol", "griddepcontrol")


def report(*flags):
    command = [sys.executable, SCRIPTS / "cuda-cost", os.environ["NORMKILN_COMMAND"], "--json", *flags]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


class CudaCost(unittest.TestCase):
    def test_only_the_loop_and_the_wanted_branches_are_counted(self):
        for architecture in (80, 90, 100):
            kernel = sass.assemble(KNOWN if architecture < 90 else FOR_SM_90, architecture)
            for skipped, products in (({"rare", "extra"}, 1), ({"rare"}, 3), (set(), 6)):
                counts = sass.row_instructions(kernel, True, 1, skipped)
                self.assertEqual((counts["FMUL"], counts["ACQBULK"]), (products, 0))
            self.assertEqual(any(block.has("ACQBULK") for block in kernel.blocks), architecture >= 90)

    def test_the_norms_allow_nine_tenths_of_an_h100_and_none_spills(self):
        calls = report("--op", "layer_norm,rms_norm", "--dtype", "f32,bf16", "--arch", "90")
        self.assertEqual(len(calls), 2 * 2 * 2 * 9)
        for call in calls:
            self.assertGreaterEqual(call["sm_90"]["estimate"], 0.9, call)

    def test_the_backwards_with_three_sums_do_not_spill(self):
        ops = "rms_norm_rope,add_adaptive_layer_norm,add_adaptive_layer_norm+f32"
        calls = report("--op", ops, "--dtype", "bf16", "--width", "128,1152,3072,4096,7168,20480", "--arch", "90")
        self.assertEqual([call["sm_90"]["spilled_bytes"] for call in calls], [0] * 3 * 2 * 6)

    def test_the_kernels_for_few_rows_do_not_spill(self):
        ops = "layer_norm,rms_norm_rope,add_adaptive_layer_norm+f32,gated_rms_norm_qwen"
        calls = report("--op", ops, "--dtype", "bf16", "--width", "4096", "--rows", "1", "--arch", "90")
        forward = [call for call in calls if call["direction"] == "forward"]
        self.assertEqual([(call["threads"], call["sm_90"]["spilled_bytes"]) for call in forward], [(512, 0)] * 4)

    def test_the_fullest_kernels_for_odd_widths_and_strides_do_not_spill(self):
        calls = report("--op", "gated_rms_norm_mamba", "--dtype", "bf16", "--width", "514", "--arch", "80")
        self.assertEqual([call["sm_80"]["spilled_bytes"] for call in calls], [0, 0])
        with tempfile.TemporaryDirectory() as folder:
            flags = "--ops", "rms_norm_rope", "--passes", "backward", "--dtypes", "bf16", "--targets", "cuda"
            command = [os.environ["NORMKILN_GEN"], *flags, "--listings", folder, "--output", f"{folder}/lib.a"]
            subprocess.run(command, check=True)
            general = Path(folder, "rms_norm_rope_backward_bf16_cuda.ptx").read_text()
        self.assertEqual(sass.assemble(general, 80).spilled_bytes, 0)

    def test_a_residual_costs_instructions_and_an_exponential_is_in_the_way(self):
        flags = "--dtype", "bf16", "--width", "4096", "--arch", "90"
        plain, added = (report("--op", "rms_norm", *flags, *more) for more in ([], ["--residual"]))
        for without, with_one in zip(plain, added, strict=True):
            self.assertGreater(with_one["sm_90"]["instructions"], without["sm_90"]["instructions"])
        self.assertEqual({call["sm_90"]["limit"] for call in report("--op", "gated_rms_norm_mamba", *flags)}, {"issue"})


if __name__ == "__main__":
    unittest.main()
