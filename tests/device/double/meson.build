# Alone in its folder, so that only a search path that names the folder finds it.
cuda_double = shared_library(
  'cuda',
  'driver.cc',
  'machine.cc',
  cpp_args: cuda_args,
  dependencies: dependency('threads'),
  gnu_symbol_visibility: 'inlineshidden',
  soversion: '1',
)
