// `normkiln tune`.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "tools/verify/shape.h"

namespace normkiln::tune {

struct Options {
  std::vector<std::string> shapes;
  bool residual = false, channels_first = false;
  std::string shapes_file;
  std::map<std::string, std::vector<std::string>> choices;  // by call key; an empty one is left to the library
  std::string library;
  std::vector<std::string> width_ranges;
  int threads = 1;
  double budget = 60;
  std::string out;
  std::string target;              // none: this CPU's
  std::string pack, pack_command;  // to make a folder for another machine
  std::string from;                // to measure there
};

// Returns the exit status, or throws.
int tune(const Options &options);

}  // namespace normkiln::tune
