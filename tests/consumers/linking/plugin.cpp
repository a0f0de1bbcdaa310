#include <normkiln/normkiln.hpp>

// The status of a forward pass with this shared object's library.
extern "C" int PLUGIN(int dtype) {  // NOLINT(readability-identifier-naming)
  try {
    normkiln::LayerNorm(4, 1e-5, false).forward(normkiln::Tensor({2, 4}, static_cast<normkiln_dtype>(dtype)));
    return NORMKILN_OK;
  } catch (const normkiln::Error &error) {
    return error.status();
  }
}
