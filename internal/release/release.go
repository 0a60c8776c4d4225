// Package release has the number of this one.
package release

// Version is the Python package's too: pyproject.toml reads this line.
const Version = "0.2.0"
