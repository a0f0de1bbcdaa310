// The symbol of a library's table. It holds a hash of this folder and normkiln.h, so that kernels link only with a
// runtime that was compiled from the same ones.
#pragma once

#ifndef NORMKILN_ABI_HASH
#error "cmake/NormkilnAbi.cmake defines NORMKILN_ABI_HASH. To check syntax only, define it as any string."
#endif

#define NORMKILN_TABLE_SYMBOL "normkiln_kernel_table_" NORMKILN_ABI_HASH
