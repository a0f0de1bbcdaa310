# Writes OUTPUT, which defines a hash of the FILES. The cache of @normkiln.op knows its compiler by that.
set(hashes "")
foreach(file IN LISTS FILES)
  file(SHA256 "${file}" hash)
  string(APPEND hashes ${hash})
endforeach()
string(SHA256 hash "${hashes}")
file(WRITE "${OUTPUT}" "namespace normkiln::python {\nextern const char *const kSources = \"${hash}\";\n}\n")
