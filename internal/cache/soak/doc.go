// Package soak has only tests: the cache under random disk faults, under kill -9,
// and as a service in real processes. CONTRIBUTING.md tells how to run their long forms.
package soak
