# Writes OUTPUT, which defines the hashes that output/kernel_cache.h declares: of the files in SHARED and CPU, and of
# those in SHARED and CUDA.
function(hash_of result)
  set(hashes "")
  foreach(file IN LISTS ARGN)
    file(SHA256 "${file}" hash)
    string(APPEND hashes ${hash})
  endforeach()
  string(SHA256 hash "${hashes}")
  set(${result} ${hash} PARENT_SCOPE)
endfunction()

hash_of(cpu ${SHARED} ${CPU})
hash_of(cuda ${SHARED} ${CUDA})
file(WRITE "${OUTPUT}" "namespace normkiln::compiler {
extern const char *const kCpuBackEnd = \"${cpu}\", *const kCudaBackEnd = \"${cuda}\";
}
")
