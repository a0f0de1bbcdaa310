# What a build reads from runtime/abi. It needs the global properties that NormkilnAddLibrary.cmake describes.

# Gives a target the hash that runtime/abi/version.h asks for. An edit to a hashed file makes CMake run again.
function(_normkiln_define_abi_hash target)
  get_property(root GLOBAL PROPERTY NORMKILN_SOURCES_DIR)
  get_property(headers GLOBAL PROPERTY NORMKILN_INCLUDE_DIR)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS "${root}/runtime/abi/*")
  list(FILTER files EXCLUDE REGEX "/[.#][^/]*$|~$")  # what editors leave
  list(APPEND files "${headers}/normkiln/normkiln.h")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
  set(hashes "")
  foreach(file IN LISTS files)
    file(SHA256 "${file}" hash)
    string(APPEND hashes ${hash})
  endforeach()
  string(SHA256 hash "${hashes}")
  string(SUBSTRING ${hash} 0 16 hash)
  target_compile_definitions(${target} PRIVATE NORMKILN_ABI_HASH="${hash}")
endfunction()

# The targets of runtime/abi/targets.h, in its order, whose architecture matches: X86, Arm, Gpu, or .* for all.
function(_normkiln_targets_of result architecture)
  get_property(root GLOBAL PROPERTY NORMKILN_SOURCES_DIR)
  file(READ "${root}/runtime/abi/targets.h" table)
  string(REGEX MATCHALL "\"[^\"\n]+\", *Architecture::k[A-Za-z0-9]+" rows "${table}")
  list(FILTER rows INCLUDE REGEX "::k(${architecture})$")
  if(NOT rows)
    message(FATAL_ERROR "${root}/runtime/abi/targets.h: no row starts with a name and Architecture::k${architecture}")
  endif()
  list(TRANSFORM rows REPLACE "\"(.+)\".*" "\\1")
  set(${result} ${rows} PARENT_SCOPE)
endfunction()
