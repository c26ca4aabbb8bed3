find_package(Threads REQUIRED)
find_path(RADDLE_DLPACK_DIR dlpack/dlpack.h REQUIRED)

add_library(RaddleRuntime OBJECT
  Api.cpp Arguments.cpp Call.cpp Cuda.cpp Driver.cpp GpuData.cpp GpuKernel.cpp Mark.cpp Module.cpp
  Overlap.cpp SharedObject.cpp ThreadPool.cpp)
target_include_directories(RaddleRuntime PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_include_directories(RaddleRuntime SYSTEM PUBLIC ${RADDLE_DLPACK_DIR})
# Only crc32 is taken from zlib's archive, so the runtime needs no zlib where it is installed.
target_link_libraries(RaddleRuntime PUBLIC Threads::Threads ${CMAKE_DL_LIBS} -l:libz.a)

add_library(raddle_runtime SHARED)
target_link_libraries(raddle_runtime PRIVATE RaddleRuntime)
target_include_directories(raddle_runtime INTERFACE
  $<TARGET_PROPERTY:RaddleRuntime,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(raddle_runtime PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
# The pool's threads run the library's code until the process ends.
target_link_options(raddle_runtime PRIVATE LINKER:-z,nodelete LINKER:--exclude-libs,libz.a)

install(TARGETS raddle_runtime)
install(FILES ${PROJECT_SOURCE_DIR}/include/raddle-c/runtime.h
              ${PROJECT_SOURCE_DIR}/include/raddle-c/module_format.h DESTINATION include/raddle-c)
install(FILES ${RADDLE_DLPACK_DIR}/dlpack/dlpack.h DESTINATION include/dlpack)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(RaddleConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/RaddleConfig.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/RaddleConfigVersion.cmake DESTINATION lib/cmake/Raddle)
