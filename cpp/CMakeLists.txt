cmake_minimum_required(VERSION 3.21)
project(replaymesh LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
option(REPLAYMESH_TESTS "Build the C++ tests, with sanitizers, instead of the extension" OFF)

# With paths relative to the repository, a build from an sdist or a clone finds the same objects.
find_program(CCACHE ccache NO_CACHE)
if(CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  get_filename_component(repository ${CMAKE_CURRENT_SOURCE_DIR} DIRECTORY)
  # Versions of CMake put the standard's flag in different places, and ccache minds the order.
  set(CMAKE_CXX_COMPILER_LAUNCHER
    env CCACHE_BASEDIR=${repository} CCACHE_IGNOREOPTIONS=-std=gnu++20 ${CCACHE})
endif()

if(REPLAYMESH_TESTS)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_options(-O1 -g1 -Wall -Wextra -Werror -D_GLIBCXX_ASSERTIONS ${sanitizers})
  add_link_options(${sanitizers})
endif()

file(GLOB store_sources CONFIGURE_DEPENDS store/*.cpp codec/*.cpp)
add_library(store STATIC ${store_sources})
target_include_directories(store PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})

if(REPLAYMESH_TESTS)
  enable_testing()
  file(GLOB test_sources CONFIGURE_DEPENDS tests/*_test.cpp)
  foreach(source ${test_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} store)
    add_test(NAME ${name} COMMAND ${name})
  endforeach()
else()
  find_package(Threads REQUIRED)
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  # One translation unit, so that pybind11's headers are compiled once. UNITY_BUILD would write a
  # file that differs between versions of CMake, which ccache would compile again.
  file(GLOB includes CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} bindings/*.cpp)
  list(TRANSFORM includes REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" includes ${includes})
  file(CONFIGURE OUTPUT bindings.cpp CONTENT "${includes}")
  pybind11_add_module(_store NO_EXTRAS ${CMAKE_CURRENT_BINARY_DIR}/bindings.cpp)
  target_link_libraries(_store PRIVATE store Threads::Threads)
  if(CCACHE)
    # pip installs pybind11 under a random name for each build, which would defeat the cache.
    file(CREATE_LINK ${pybind11_INCLUDE_DIR} ${CMAKE_CURRENT_BINARY_DIR}/include SYMBOLIC)
    target_include_directories(_store SYSTEM BEFORE PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/include)
  endif()
  install(TARGETS _store DESTINATION replaymesh/model)

  Python_add_library(_sockets MODULE WITH_SOABI sockets/module.cpp)
  target_include_directories(_sockets PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(_sockets PRIVATE ${CMAKE_DL_LIBS})
  install(TARGETS _sockets DESTINATION replaymesh/transport)
endif()
