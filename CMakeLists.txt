cmake_minimum_required(VERSION 3.21)
project(kvfuse LANGUAGES CXX)

option(KVFUSE_WERROR "Treat compiler warnings as errors" OFF)
set(KVFUSE_ORT_INCLUDE "$ENV{KVFUSE_ORT_INCLUDE}" CACHE PATH
    "The folder that holds onnxruntime_c_api.h (1.24 or later); if empty, it is downloaded")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra $<$<BOOL:${KVFUSE_WERROR}>:-Werror>)
add_link_options(-Wl,--no-undefined -Wl,--exclude-libs,ALL)

if(NOT KVFUSE_ORT_INCLUDE)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/custom_ops/ort/fetch_headers.py
            ${PROJECT_BINARY_DIR}/ort
    COMMAND_ERROR_IS_FATAL ANY)
  set(KVFUSE_ORT_INCLUDE ${PROJECT_BINARY_DIR}/ort/include/onnxruntime/core/session)
endif()
include_directories(custom_ops ${PROJECT_BINARY_DIR})
include_directories(SYSTEM ${KVFUSE_ORT_INCLUDE})
find_package(Threads REQUIRED)

file(GLOB contract_sources CONFIGURE_DEPENDS custom_ops/shared/*.cpp custom_ops/generated/*.cpp)
add_library(contracts OBJECT ${contract_sources})

file(GLOB cpu_sources CONFIGURE_DEPENDS custom_ops/cpu/*.cpp custom_ops/ort/cpu/*.cpp)
list(FILTER cpu_sources EXCLUDE REGEX simd_kernels)
add_library(kvfuse_cpu MODULE ${cpu_sources})
target_link_libraries(kvfuse_cpu PRIVATE contracts Threads::Threads)

function(add_instruction_set name)
  add_library(simd_${name} OBJECT custom_ops/cpu/simd_kernels.cpp)
  target_compile_definitions(simd_${name} PRIVATE KVFUSE_ISA=k${name})
  target_compile_options(simd_${name} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(kvfuse_cpu PRIVATE simd_${name})
endfunction()
add_instruction_set(Portable)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_instruction_set(Avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(Avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512vl)
endif()

# The kernels are compiled when a session starts, so the provider carries their source.
function(embed header)
  get_property(embedded GLOBAL PROPERTY embedded)
  if(header IN_LIST embedded)
    return()
  endif()
  set_property(GLOBAL APPEND PROPERTY embedded ${header})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS custom_ops/${header})
  file(READ custom_ops/${header} contents)
  string(REGEX MATCHALL "#include \"[^\"]*" includes "${contents}")
  list(TRANSFORM includes REPLACE ".*\"" "")
  foreach(included ${includes})
    embed(${included})
  endforeach()
  string(REGEX REPLACE "#(pragma once|include \"[^\n]*)\n" "" contents "${contents}")
  set_property(GLOBAL APPEND_STRING PROPERTY kernel_source "${contents}")
endfunction()
file(GLOB_RECURSE kernel_headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/custom_ops
     custom_ops/hip/*.h)
foreach(header ${kernel_headers})
  embed(${header})
endforeach()
get_property(kernel_source GLOBAL PROPERTY kernel_source)
file(CONFIGURE OUTPUT kernel_source.inc CONTENT "R\"kernels(@kernel_source@)kernels\"" @ONLY)

if(NOT SKBUILD_PROJECT_VERSION)
  set(SKBUILD_PROJECT_VERSION 0.0.0)
endif()
file(GLOB_RECURSE provider_sources CONFIGURE_DEPENDS custom_ops/ort/provider/*.cpp
     custom_ops/ort/hosted/*.cpp custom_ops/ort/exports.cpp custom_ops/runtime/*.cpp)
add_library(kvfuse_provider MODULE ${provider_sources})
target_compile_definitions(kvfuse_provider PRIVATE KVFUSE_VERSION="${SKBUILD_PROJECT_VERSION}")
target_link_libraries(kvfuse_provider PRIVATE contracts Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(kvfuse_provider PRIVATE -Wl,-z,nodelete)

install(TARGETS kvfuse_cpu kvfuse_provider LIBRARY DESTINATION kvfuse)
