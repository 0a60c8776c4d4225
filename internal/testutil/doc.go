// Package testutil has the assertions and helpers that all tests share. An assertion that fails ends the test
// unless it says otherwise, so call it from the test's goroutine.
//
// The package imports nothing of Telpher's and no client library, so that any test can use it. A helper that has to
// is in a subpackage: devicetest imports device, which would be a cycle for the tests of the drivers under it, shapetest
// imports kvcache, and etcdtest and s3test would link their clients into every test. A seam's conformance suite stays beside the seam.
package testutil
