// The symbol of a library's table, which holds the version of this folder.
#pragma once

#define NORMKILN_TABLE_SYMBOL "normkiln_kernel_table_4"
