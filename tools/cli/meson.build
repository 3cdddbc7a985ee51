ckpt_cli = executable(
  'ckpt',
  files('inspect.cc', 'ls.cc', 'main.cc', 'output.cc', 'retain.cc', 'verify.cc'),
  dependencies: [core_dep, dependency('CLI11'), dependency('libcrypto'), dependency('nlohmann_json')],
  install: true,
)
