"""The inference methods, the choice among them, `sample` and `explain`."""
