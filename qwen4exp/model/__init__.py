"""The model in plain torch: its blocks, its MTP draft layer, its state pool and its presets."""
