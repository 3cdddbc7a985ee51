core_sources = files(
  'base/checksum.cc',
  'base/dtype.cc',
  'base/flat.cc',
  'base/free_memory.cc',
  'base/log.cc',
  'base/numbers.cc',
  'base/pages.cc',
  'base/pattern.cc',
  'base/status.cc',
  'base/text.cc',
  'base/thread.cc',
  'base/value.cc',
  'base/workers.cc',
  'layout/assemble.cc',
  'layout/box.cc',
  'layout/flat.cc',
  'layout/holdings.cc',
  'layout/layout.cc',
  'layout/path.cc',
  'layout/piece_index.cc',
  'layout/planner.cc',
  'store/directory.cc',
  'store/file_io.cc',
  'store/io_queue.cc',
  'codec/block_reader.cc',
  'codec/block_writer.cc',
  'codec/checkpoint.cc',
  'codec/compaction.cc',
  'codec/frame.cc',
  'codec/gather.cc',
  'codec/layout_file.cc',
  'codec/names.cc',
  'codec/planes.cc',
  'codec/read_job.cc',
  'codec/records.cc',
  'codec/saved_step.cc',
  'codec/stored_range.cc',
  'codec/verify.cc',
  'device/download.cc',
  'device/host_copy.cc',
  'device/region.cc',
  'device/upload.cc',
  'net/address.cc',
  'net/channel.cc',
  'net/endpoint.cc',
  'net/forks.cc',
  'net/link.cc',
  'net/messages.cc',
  'net/zmq_support.cc',
  'erasure/stripes.cc',
  'cluster/atlas.cc',
  'cluster/messages.cc',
  'cluster/shared_slot.cc',
  'cluster/soundness.cc',
  'sidecar/ascent.cc',
  'sidecar/berths.cc',
  'sidecar/tenant.cc',
  'sidecar/tenant_link.cc',
  'sidecar/view.cc',
  'sidecar/view_reader.cc',
  'engine/agent_sink.cc',
  'engine/agreement.cc',
  'engine/attempt.cc',
  'engine/cadence.cc',
  'engine/catalog.cc',
  'engine/collector.cc',
  'engine/committer.cc',
  'engine/control.cc',
  'engine/copy_plan.cc',
  'engine/decider.cc',
  'engine/keeper.cc',
  'engine/ledger.cc',
  'engine/part_writer.cc',
  'engine/planning.cc',
  'engine/pool.cc',
  'engine/prospects.cc',
  'engine/rendezvous.cc',
  'engine/restore.cc',
  'engine/restore_fit.cc',
  'engine/restore_search.cc',
  'engine/retention.cc',
  'engine/session.cc',
  'engine/sink.cc',
  'engine/slot_book.cc',
  'engine/snapshot.cc',
  'engine/sources.cc',
  'engine/state_binding.cc',
  'engine/store_sink.cc',
  'engine/trace.cc',
  'client/c_checkpointer.cc',
  'client/c_layout.cc',
  'client/c_source.cc',
  'client/c_state.cc',
  'client/checkpointer.cc',
  'client/layout.cc',
  'client/sigterm.cc',
  'client/source.cc',
)

subdir('foreign')
subdir('rules')
subdir('ranks')
subdir('s3')
bucket_sources = files('store/bucket.cc', 'store/bucket_leases.cc', 'store/bucket_transfers.cc', 'store/paths.cc')
core_sources += foreign_sources + rules_sources + ranks_sources + s3_sources + bucket_sources

# Only the headers of the CUDA Toolkit are used. The driver is loaded at run time.
cuda_args = []
have_cuda = false
if not get_option('cuda').disabled()
  cuda_folders = [get_option('toolkit_include')]
  if cuda_folders == ['']
    cuda_home = run_command('printenv', 'CUDA_HOME', check: false).stdout().strip()
    cuda_folders = cuda_home == '' ? [] : [cuda_home / 'include']
    nvcc = find_program('nvcc', required: false)
    if nvcc.found()
      cuda_folders += import('fs').parent(nvcc.full_path()) / '..' / 'include'
    endif
    cuda_folders += '/usr/local/cuda/include'
  endif
  foreach folder : cuda_folders
    if not have_cuda and import('fs').exists(folder / 'cudaTypedefs.h')
      cuda_args = ['-isystem' + folder]
      have_cuda = true
    endif
  endforeach
  have_cuda = have_cuda or cpp.has_header('cudaTypedefs.h')
endif
if get_option('cuda').enabled() and not have_cuda
  error('cudaTypedefs.h was not found: set CUDA_HOME or -Dtoolkit_include')
endif
gpu_sources = have_cuda ? files('device/cuda_driver.cc', 'device/gpu_cuda.cc') : files('device/gpu_absent.cc')
summary('CUDA', have_cuda ? 'yes' : 'no: the headers were not found, so this build is host-only')

xxhash = dependency('libxxhash')
core_args = []
if cpp.has_header('xxh_x86dispatch.h') and cpp.has_function('XXH3_128bits_dispatch', dependencies: xxhash)
  core_args += '-DCKPT_HAVE_XXH_DISPATCH'
endif

core_deps = [
  schemas_dep,
  xxhash,
  dependency('cppzmq'),
  dependency('flatbuffers').partial_dependency(compile_args: true, includes: true),
  dependency('fmt'),
  dependency('libcurl'),
  dependency('libisal'),
  dependency('liburing'),
  dependency('libzmq'),
  dependency('libzstd'),
  dependency('nlohmann_json'),
  dependency('openssl'),
  dependency('pugixml'),
  dependency('spdlog'),
  dependency('threads'),
  dependency('tomlplusplus'),
  cpp.find_library('dl', required: false),
]
core_include = [public_include, include_directories('.')]
core_options = {
  'dependencies': core_deps,
  'include_directories': core_include,
  'gnu_symbol_visibility': 'inlineshidden',
  'pic': true,
}
core = static_library('ckpt_core', core_sources, cpp_args: core_args + coverage_args, kwargs: core_options)
# Apart, so that builds with and without CUDA share the rest in a compiler cache.
gpu = static_library('ckpt_gpu', gpu_sources, cpp_args: cuda_args, kwargs: core_options)
# For the programs and the tests, which use more than the public API.
core_dep = declare_dependency(link_with: [core, gpu], dependencies: core_deps, include_directories: core_include)

# What trainers need only in replica groups, and the programs always.

wire = static_library(
  'ckpt_wire',
  'net/bulk.cc',
  'net/key.cc',
  'net/port.cc',
  'net/switchboard.cc',
  'replica/messages.cc',
  cpp_args: coverage_args,
  kwargs: core_options,
)
wire_dep = declare_dependency(link_with: wire, dependencies: core_dep)

subdir('exchange')
subdir('catchup')
subdir('replica')
replica = static_library(
  'ckpt_replica',
  exchange_sources + catchup_sources + replica_sources,
  files('client/c_replica_group.cc', 'client/replica_group.cc'),
  # A fused multiply-add would round sums differently on the CPUs that have one.
  cpp_args: '-ffp-contract=off',
  kwargs: core_options,
)
replica_dep = declare_dependency(link_with: replica, dependencies: wire_dep)

# What only the programs need, so that a trainer's process loads none of it.
service_deps = [wire_dep, dependency('CLI11')]
service = static_library(
  'ckpt_service',
  'daemon/command_line.cc',
  'daemon/mistakes.cc',
  'daemon/process.cc',
  'erasure/combination.cc',
  cpp_args: coverage_args,
  dependencies: service_deps,
)
# How the coordinator takes saves from level to level, and the pace that it sets the agents.
ladder = static_library(
  'ckpt_ladder',
  'cluster/grouping.cc',
  'cluster/pace.cc',
  'engine/briefing.cc',
  'engine/campaign.cc',
  'engine/ladder.cc',
  'engine/ladder_repair.cc',
  'engine/ladder_succession.cc',
  'engine/placement.cc',
  'engine/scene.cc',
  'engine/stock.cc',
  'engine/stock_inquiry.cc',
  cpp_args: coverage_args,
  dependencies: core_dep,
)
service_dep = declare_dependency(link_with: [service, ladder], dependencies: service_deps)

# The daemons' HTTP endpoint.
monitor_deps = [service_dep, dependency('libmicrohttpd', version: '>= 0.9.73'), dependency('prometheus-cpp-core')]
monitor = static_library('ckpt_monitor', 'daemon/exposition.cc', 'daemon/http.cc', 'daemon/monitor.cc', dependencies: monitor_deps)
monitor_dep = declare_dependency(link_with: monitor, dependencies: monitor_deps)

subdir('convert')

library_options = {
  'link_whole': [core, gpu, wire, replica],
  'dependencies': core_deps,
  'link_args': '-Wl,--version-script=' + meson.current_source_dir() / 'client/exports.map',
  'link_depends': 'client/exports.map',
  'install': true,
}
if get_option('python')
  python = import('python').find_installation(pure: false)
  install_subdir('python/ckpt', install_dir: python.get_install_dir(), exclude_directories: '__pycache__', install_tag: 'python-runtime')
  library_options += {'install_dir': python.get_install_dir() / 'ckpt'}
else
  install_subdir('../include/ckpt', install_dir: get_option('includedir'))
  library_options += {'soversion': '0', 'version': meson.project_version()}
endif
libckpt = shared_library('ckpt', kwargs: library_options)
if not get_option('python')
  # No dependency appears in the headers, so users need none of their files.
  import('pkgconfig').generate(
    name: 'ckpt',
    description: 'Fault-tolerant checkpoints for distributed training',
    libraries: ['-L${libdir}', '-lckpt'],
  )
endif
ckpt_dep = declare_dependency(link_with: libckpt, include_directories: public_include)
