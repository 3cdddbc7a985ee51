preset_items = ''
foreach name : ['gpt2', 'llama', 'mixtral']
  text = import('fs').read('../../formats/presets' / name + '.toml')
  preset_items += '{"' + name + '", R"toml(' + text + ')toml"},'
endforeach

rules_sources = files(
  'cut.cc',
  'division.cc',
  'infer.cc',
  'mesh.cc',
  'name_pattern.cc',
  'naming.cc',
  'numbering.cc',
  'problems.cc',
  'rules.cc',
  'scheme.cc',
  'units.cc',
)
rules_sources += configure_file(input: 'presets.cc.in', output: 'presets.cc', configuration: {'PRESETS': preset_items})
