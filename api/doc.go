// Package api has no code. Its folder has samples of what users store and golden files of what they script against,
// and its tests are those that span the module: see CONTRIBUTING.md.
package api
