// The two norms, which normkiln_forward and op files share.
#pragma once

#include "generators/algorithm/rows.h"

namespace normkiln::compiler {

// xhat = (x - centre) * rstd + shift. RMSNorm has rstd alone.
struct Normaliser {
  Expr centre, rstd, shift;

  Expr operator()(const Expr &x) const { return centre.defined() ? fused(x - centre, rstd, shift) : x * rstd; }
};

Normaliser measure(bool centres, const Expr &x, const Expr &eps, Rows &row);

// The gradient of x, where `g` is that of xhat.
Expr norm_gradient(const Normaliser &norm, const Expr &xhat, const Expr &g, Rows &row);

// The passes of layer_norm and rms_norm.
void norm_forward(Rows &row);
void norm_backward(Rows &row);

}  // namespace normkiln::compiler
