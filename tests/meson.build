gtest_dep = [dependency('gtest', main: true), dependency('gmock')]

configure_file(output: 'foreign_samples.h', configuration: {'CKPT_FOREIGN_SAMPLES': '"@0@/foreign/samples/"'.format(meson.current_source_dir())})

host_tests = executable(
  'host_tests',
  'base/base_test.cc',
  'base/numbers_test.cc',
  'client/hand_sharding_test.cc',
  'client/restore_test.cc',
  'client/save_test.cc',
  'client/state_test.cc',
  'codec/format_test.cc',
  'codec/incremental_test.cc',
  'engine/cadence_test.cc',
  'engine/decider_test.cc',
  'engine/durability_test.cc',
  'engine/simulation_test.cc',
  'foreign/foreign_test.cc',
  'layout/layout_test.cc',
  'net/link_test.cc',
  's3/s3_test.cc',
  'store/store_test.cc',
  'support/support.cc',
  dependencies: [core_dep, gtest_dep],
  # Optimising the tests' own code would take far longer than running it.
  override_options: ['optimization=0'],
)
test('host', host_tests, timeout: 900)

cluster_tests = executable(
  'cluster_tests',
  'catchup/digester_test.cc',
  'catchup/joining.cc',
  'catchup/snapshot_test.cc',
  'catchup/steps_test.cc',
  'cluster/cluster_test.cc',
  'cluster/daemons_test.cc',
  'cluster/pace_test.cc',
  'coordinator/council_test.cc',
  'coordinator/stock_test.cc',
  'coordinator/succession_test.cc',
  'erasure/erasure_test.cc',
  'exchange/arithmetic_test.cc',
  'exchange/exchange_test.cc',
  'exchange/ring_test.cc',
  'replica/replica_group_test.cc',
  'sidecar/ascent_test.cc',
  'support/support.cc',
  '../tools/cli/child.cc',
  cpp_args: ['-DCKPT_AGENT_PATH="agent/ckpt-agent"', '-DCKPT_COORDINATOR_PATH="coordinator/ckpt-coordinator"'],
  dependencies: [council_dep, replica_dep, gtest_dep],
  override_options: ['optimization=0'],
)
test('cluster', cluster_tests, depends: [ckpt_agent, ckpt_coordinator], workdir: meson.project_build_root(), timeout: 900)

c_api_test = executable('c_api_test', 'client/c_api_test.c', dependencies: ckpt_dep)
test('c_api', c_api_test, timeout: 300)

executable('report_printer', 'drill/report_printer.cc', '../tools/cli/output.cc', dependencies: drill_report_dep, override_options: ['optimization=0'])

subdir('device')
subdir('simulation')
subdir('fuzz')
