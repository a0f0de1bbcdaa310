# shellcheck shell=bash
# What the tests of the build share.
export CMAKE_GENERATOR=Ninja CMAKE_BUILD_PARALLEL_LEVEL=4

fail() { echo "FAILED: $*" >&2 && exit 1; }
says() { grep -q -- "$1" "$2" || fail "expected '$1' in: $(cat "$2")"; }
never_says() { { [[ -f $2 ]] && ! grep -E -- "$1" "$2"; } || fail "did not expect '$1' in $2"; }
# Runs a command that has to fail with the given message.
refuses() { ! "${@:2}" >refusal.log 2>&1 || fail "'${*:2}' succeeded"; says "$1" refusal.log; }

# Copies the given checkout to ./source.
copy_source() {
  mkdir source
  cp -r "$1"/{CMakeLists.txt,LICENSE,README.md,cmake,docs,examples,generators,ops,runtime,schedules,tests,tools} source
}

# Runs a function in a new folder, which stays if it fails.
run_in() {
  rm -rf "$1"
  mkdir -p "$1"
  cd "$1" || exit
  "$2"
  rm -rf "$1"
}
