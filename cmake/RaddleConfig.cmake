# find_package(Raddle) gives Raddle::runtime: libraddle_runtime and its C headers.
get_filename_component(_raddle_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET Raddle::runtime)
  add_library(Raddle::runtime SHARED IMPORTED)
  set_target_properties(Raddle::runtime PROPERTIES
    IMPORTED_LOCATION "${_raddle_root}/lib/libraddle_runtime.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_raddle_root}/include")
endif()
unset(_raddle_root)
