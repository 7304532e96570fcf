"""What the user asks for: the YAML config, the table of knobs, and one value for each knob."""
