// Files and programs for the tests of the compiler and the command.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <array>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <sstream>

namespace normkiln::tests {

inline std::string read_file(const std::filesystem::path &path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

class InTemporaryFolder : public testing::Test {
 protected:
  void SetUp() override {
    std::string name = testing::TempDir() + "normkiln test XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    folder_ = name;
    std::filesystem::current_path(folder_);
  }
  void TearDown() override {
    std::filesystem::current_path(folder_.parent_path());
    std::filesystem::remove_all(folder_);
  }

  static std::string write(const std::string &text, const std::string &name = "my.json") {
    std::ofstream(name, std::ios::binary) << text;
    return name;
  }

 private:
  std::filesystem::path folder_;
};

struct Outcome {
  int status;  // -1 after a signal
  std::string output;
};

// The shell's command is the test's own text. Standard error is part of the output.
inline Outcome shell(const std::string &command) {
  FILE *pipe = popen(("exec 2>&1; " + command).c_str(), "r");  // NOLINT(bugprone-command-processor)
  std::string output;
  for (std::array<char, 4096> line{}; std::fgets(line.data(), line.size(), pipe) != nullptr;) output += line.data();
  const int status = pclose(pipe);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output};
}

}  // namespace normkiln::tests
