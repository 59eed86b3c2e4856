"""How a parameter depends on a variable: by selection, as a power, or affinely."""
