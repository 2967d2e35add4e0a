"""One ml-collections file for each experiment. Their shared settings are in `presets`."""
