// Package release has the number of this one.
package release

// Version is that of pyproject.toml.
const Version = "0.1.0"
