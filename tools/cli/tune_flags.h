// The flags of `normkiln tune`.
#pragma once

#include <CLI/CLI.hpp>

#include "tools/tune/tune.h"

namespace normkiln::tune {

const CLI::App &add_subcommand(CLI::App &app, Options &options);

}  // namespace normkiln::tune
