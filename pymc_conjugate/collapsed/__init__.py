"""The model without its blocks: its density, and exact draws of what was marginalised."""
