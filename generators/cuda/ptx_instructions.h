// What a CUDA thread does beside arithmetic, as Halide calls. The name of such a call is an LLVM intrinsic or a line of
// PTX, in which $0 and on are the lanes of the result and then those of the arguments. A line that has both a predicate
// and a result leaves its last argument there when it is skipped.
#pragma once

#include "generators/algorithm/rows.h"
#include "generators/spec/kernel_spec.h"

namespace normkiln::compiler::ptx {

// The buffer that holds the kernel's CudaArguments.
constexpr const char *kArguments = "arguments";
Expr argument(Halide::Type type, const Expr &byte_offset);

inline bool is_surely(const Expr &condition) {
  return Halide::Internal::is_const_one(Halide::Internal::simplify(condition));
}

// Such as "tid.x".
Expr special(const std::string &name);

// Of the threads of a warp: the value of the one whose lane differs by `mask`, and whether any has `condition`.
Expr exchange(const Expr &value, const Expr &mask);
Expr any_in_warp(const Expr &condition);

// Each waits for all threads of the block.
Expr barrier();
Expr any_in_block(const Expr &condition);

// Global memory, up to 16 bytes at once. What is read once should not push out of L1 what every row reads. Nothing is
// loaded as read-only, since the kernel in front may still be writing it when this one starts.
enum class Use { kPlain, kOnce };
Expr load(const Expr &when, const Expr &address, const Expr &otherwise, Use use = Use::kPlain);
Expr store(const Expr &when, const Expr &address, const Expr &value);
Expr prefetch(const Expr &when, const Expr &address);

// Rounds to nearest even: one value to a dtype, or two to the halves of a word.
Expr narrow(const Expr &value, normkiln_dtype dtype);
Expr narrow(const Expr &low, const Expr &high, normkiln_dtype dtype);

// The same word, which no compiler takes for the same.
Expr disguised(const Expr &word);

// The sums of the halves of two words of f16 or bf16. They have the bits of sums in f32 that are then rounded.
Expr add_pairs(const Expr &a, const Expr &b, normkiln_dtype dtype);

// Rounds four values to the bytes of a word.
Expr narrow_to_i8(const Values &values);

// Of a 32-bit index: address + index * size, and index * fraction / 2^64.
Expr element_at(const Expr &address, const Expr &index, int size);
Expr high_product(const Expr &index, const Expr &fraction);

// A comment, which stays where it is. scripts/cuda-cost reads some.
Expr comment(const std::string &line);

// Two bytes, for a GPU that converts_f8.
Expr narrow_to_f8(const Expr &low, const Expr &high);

// A kernel's first line. It is a comment, until ptx_for() meets a GPU that overlaps kernels. Unless it releases the
// next kernel there, that starts when this one ends.
Expr wait_for_earlier(bool releases_later);
constexpr const char *kWaitLine = "// griddepcontrol.wait;";

}  // namespace normkiln::compiler::ptx
