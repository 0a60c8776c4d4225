// Package testutil has the assertions and helpers that all tests share. An assertion that fails ends the test,
// so call it from the test's goroutine.
//
// The package imports nothing of Telpher's and no client library, so that any test can use it. A helper that has to
// is in a subpackage: devicetest imports device, whose own tests import this package, and etcdtest and s3test
// would link their clients into every test.
package testutil
