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

// Such as "tid.x".
Expr special(const std::string &name);

// Of the threads of a warp: the value of the one whose lane differs by `mask`, and whether any has `condition`.
Expr exchange(const Expr &value, int mask);
Expr any_in_warp(const Expr &condition);

// Each waits for all threads of the block.
Expr barrier();
Expr any_in_block(const Expr &condition);

// Global memory, up to 16 bytes at once. What is read once should not push out of L1 what every row reads. Only what
// no thread of the launch writes is kReadOnly.
enum class Use { kPlain, kOnce, kReadOnly };
Expr load(const Expr &when, const Expr &address, const Expr &otherwise, Use use = Use::kPlain);
Expr store(const Expr &when, const Expr &address, const Expr &value);
Expr prefetch(const Expr &when, const Expr &address);

// Rounds to nearest even: one value to a dtype, or two to the halves of a word.
Expr narrow(const Expr &value, normkiln_dtype dtype);
Expr narrow(const Expr &low, const Expr &high, normkiln_dtype dtype);

// The same word, which no compiler takes for the same.
Expr disguised(const Expr &word);

Expr high_product(const Expr &a, const Expr &b);

}  // namespace normkiln::compiler::ptx
