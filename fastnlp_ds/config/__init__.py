"""Options, presets and the resolution of a DeepSpeed config. Nothing here needs a process group."""
